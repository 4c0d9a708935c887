// Measures the two factors of the exposure (see plan.h): the values' peak and the weights' norm.
#pragma once

#include "common/parallel.h"
#include "common/range.h"
#include "common/simd.h"

namespace fcl::FCL_TARGET {

// The largest magnitude among some vectors. Read as integers, NaNs are larger than infinity.
struct Peak {
  MaskOf<Floats> bits{};

  FCL_INLINE void include(Floats values) { bits = max(bits, MaskOf<Floats>(values) & 0x7fffffff); }
  float value() const {
    const Floats magnitudes = Floats(min(bits, MaskOf<Floats>(broadcast(__builtin_inff()))));
    float largest = 0;
    for (int lane = 0; lane < kLanes; ++lane) largest = max(largest, magnitudes[lane]);
    return largest;
  }
};

// The largest L2 norm of one output channel's weights, or infinity if there is a NaN.
inline float largest_norm(const View<const float, 3>& weight, Index threads) {
  constexpr Index kMaxParts = 64, kPartFloats = 1 << 15;
  const Index row_floats = weight.size[1] * weight.size[2];
  // A row without gaps is one run, in whichever order its two axes are stored.
  const bool one_run = (weight.stride[2] == 1 && weight.stride[1] == weight.size[2]) ||
                       (weight.stride[1] == 1 && weight.stride[2] == weight.size[1]);
  const Index runs = one_run ? 1 : weight.size[2], length = one_run ? row_floats : weight.size[1];
  const Index stride = one_run ? 1 : weight.stride[1];
  const Index parts = min(ceil_div(weight.size[0] * row_floats, kPartFloats), kMaxParts);
  float largest[kMaxParts] = {};
  parallel_for(parts, threads, [&](Index part, Index) {
    const Range rows = nth_part({0, weight.size[0]}, part, parts);
    Peak peak;
    for (Index row = rows.begin; row < rows.end; ++row) {
      Floats squares[4] = {};
      for (Index run = 0; run < runs; ++run) {
        const float* values = weight.data + row * weight.stride[0] + run * weight.stride[2];
        Index done = 0;
        for (; stride == 1 && done + 4 * kLanes <= length; done += 4 * kLanes) {
          unroll<4>([&](auto index) FCL_LAMBDA {
            const Floats some = load(values + done + index * kLanes);
            squares[index] += some * some;
          });
        }
        for (; done < length; done += kLanes) {
          const Floats some = load_lanes(values + done * stride, length - done, stride);
          squares[0] += some * some;
        }
      }
      const Floats all = squares[0] + squares[1] + squares[2] + squares[3];
      float total = 0;
      for (int lane = 0; lane < kLanes; ++lane) total += all[lane];
      peak.include(broadcast(total));
    }
    largest[part] = peak.value();
  });
  for (Index part = 1; part < parts; ++part) largest[0] = max(largest[0], largest[part]);
  return __builtin_sqrtf(largest[0]);
}

struct WeightNorms {
  float hidden, input;
};

inline double exposure_of(const Peak& hidden, const Peak& input, WeightNorms norms) {
  if (max(norms.hidden, norms.input) == __builtin_inff()) return __builtin_inf();
  // The floor catches values that overflow in the transform although their weights are zero.
  const auto product = [](const Peak& peak, double norm) { return peak.value() * (norm + 1e-20); };
  // Strong recurrent weights also magnify each step's errors in the steps after it.
  const double gain = norms.hidden / 1.5, feedback = min(max(gain * gain * gain * gain, 1.0), 30.0);
  return product(hidden, norms.hidden * feedback) + product(input, norms.input);
}

}  // namespace fcl::FCL_TARGET
