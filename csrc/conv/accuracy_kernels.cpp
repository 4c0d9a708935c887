#include "conv/accuracy.h"

namespace fcl::FCL_TARGET::conv {
namespace {

// Of the documented 5e-5, this leaves a margin for the estimate of the error.
constexpr double kAllowedError = 3e-5;

// Of values times `scale`.
float sum_of_squares(const float* values, Index count, Index stride, float scale = 1) {
  Floats squares[4] = {};
  Index done = 0;
  for (; stride == 1 && done + 4 * kLanes <= count; done += 4 * kLanes) {
    unroll<4>([&](auto index) FCL_LAMBDA {
      const Floats some = load(values + done + index * kLanes) * scale;
      squares[index] += some * some;
    });
  }
  for (; done < count; done += kLanes) {
    const Floats some = load_lanes(values + done * stride, count - done, stride) * scale;
    squares[0] += some * some;
  }
  return sum_of_lanes(squares[0] + squares[1] + squares[2] + squares[3]);
}

}  // namespace

RowNorms measure_rows(const View<const float, 3>& weight, Index step, Index threads) {
  constexpr Index kMaxParts = 64, kPartFloats = 1 << 17;
  const Index rows = ceil_div(weight.size[0], step), row_floats = weight.size[1] * weight.size[2];
  // A row without gaps is one run, in whichever order its two axes are stored.
  const bool one_run = (weight.stride[2] == 1 && weight.stride[1] == weight.size[2]) ||
                       (weight.stride[1] == 1 && weight.stride[2] == weight.size[1]);
  const Index runs = one_run ? 1 : weight.size[2], length = row_floats / runs;
  const Index parts = min(ceil_div(rows * row_floats, kPartFloats), kMaxParts);
  float largest[kMaxParts], totals[kMaxParts];
  parallel_for(parts, threads, [&](Index part, Index) {
    const Range own = nth_part({0, rows}, part, parts);
    float own_largest = 0, total = 0;
    for (Index row = own.begin; row < own.end; ++row) {
      float square = 0;
      for (Index run = 0; run < runs; ++run) {
        square +=
            sum_of_squares(weight.data + row * step * weight.stride[0] + run * weight.stride[2],
                           length, one_run ? 1 : weight.stride[1]);
      }
      own_largest = max(square, own_largest);
      total += square;
    }
    largest[part] = own_largest;
    totals[part] = total;
  });
  for (Index part = 1; part < parts; ++part) {
    largest[0] = max(largest[0], largest[part]);
    totals[0] += totals[part];
  }
  if (!(totals[0] < __builtin_inff())) return {__builtin_inff(), __builtin_inff()};
  return {__builtin_sqrtf(largest[0]), __builtin_sqrtf(totals[0] / rows)};
}

double growth_for_result(double square, double noise, double growth) {
  const double allowed = kAllowedError * kAllowedError * square;
  if (growth <= harmless_growth(1) || !(noise > allowed)) return 0;
  return max(0.9 * growth * __builtin_sqrt(allowed / noise), harmless_growth(1));
}

double growth_for_gradient(const View<float, 3>& gradient, double noise, double growth) {
  if (gradient.data == nullptr || noise == 0) return 0;
  // In units of the size that would do, which the first few rows nearly always reach.
  const double unit = noise / (kAllowedError * kAllowedError);
  const float scale = static_cast<float>(min(1 / __builtin_sqrt(unit), 1e38));
  double total = 0;
  for (Index row = 0; row < gradient.size[0] && total < 1; ++row) {
    total += sum_of_squares(gradient.data + row * gradient.stride[0],
                            gradient.size[1] * gradient.size[2], 1, scale);
  }
  return growth_for_result(total * unit, noise, growth);
}

}  // namespace fcl::FCL_TARGET::conv
