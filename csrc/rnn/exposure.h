// Measures the two factors of the exposure (see plan.h): the values' peak and the weights' norm.
#pragma once

#include "rnn/buffers.h"
#include "simd/parallel.h"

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

inline void raise_atomically(float& largest, float value) {
  float known;
  __atomic_load(&largest, &known, __ATOMIC_RELAXED);
  while (known < value && !__atomic_compare_exchange(&largest, &known, &value, true,
                                                     __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
}

// The largest L2 norm of one output channel's weights, or infinity if there is a NaN.
inline float largest_norm(const View<const float, 3>& weight, Index threads) {
  constexpr Index kMaxParts = 64, kPartFloats = 1 << 17;
  const Index row_floats = weight.size[1] * weight.size[2];
  // A row without gaps is one run, in whichever order its two axes are stored.
  const bool one_run = (weight.stride[2] == 1 && weight.stride[1] == weight.size[2]) ||
                       (weight.stride[1] == 1 && weight.stride[2] == weight.size[1]);
  const Index runs = one_run ? 1 : weight.size[2], length = one_run ? row_floats : weight.size[1];
  const Index stride = one_run ? 1 : weight.stride[1];
  const Index parts = min(ceil_div(weight.size[0] * row_floats, kPartFloats), kMaxParts);
  float largest = 0;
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
    raise_atomically(largest, peak.value());
  });
  return __builtin_sqrtf(largest);
}

// Watches the frames that a pass is about to convolve.
class ExposureMeter {
 public:
  explicit ExposureMeter(const Layer& layer) : layer_(layer) {}

  // Call it before exposure().
  void weigh(Index threads) {
    if (layer_.taps == 1 || hidden_norm_ > 0) return;  // A kernel of one tap has no tiles.
    hidden_norm_ = largest_norm(layer_.weight_hh, threads);
    input_norm_ = largest_norm(layer_.weight_ih, threads);
  }

  // Several threads may call these at once.
  void watch_hidden(const Planes& maps, Index sample, Range pixels) {
    watch(maps, sample, pixels, hidden_peak_);
  }
  void watch_input(const Planes& maps, Index sample, Range pixels) {
    watch(maps, sample, pixels, input_peak_);
  }

  double exposure() const {
    if (max(hidden_norm_, input_norm_) == __builtin_inff()) return __builtin_inf();
    // Strong recurrent weights also magnify each step's errors in the steps after it.
    const double gain = hidden_norm_ / 1.5,
                 feedback = min(max(gain * gain * gain * gain, 1.0), 30.0);
    // The floor catches values that overflow in the transform although their weights are zero.
    return hidden_peak_ * (hidden_norm_ * feedback + 1e-20) + input_peak_ * (input_norm_ + 1e-20);
  }

 private:
  void watch(const Planes& maps, Index sample, Range pixels, float& largest) const {
    if (layer_.taps == 1) return;
    Peak peak;
    for (Index plane = 0; plane < maps.count(); ++plane) {
      const float* values = maps.at(sample, plane);
      for (Index pixel = pixels.begin; pixel < pixels.end; ++pixel)
        peak.include(load(values + pixel * kLanes));
    }
    raise_atomically(largest, peak.value());
  }

  const Layer& layer_;
  float hidden_norm_ = 0, input_norm_ = 0;
  float hidden_peak_ = 0, input_peak_ = 0;
};

}  // namespace fcl::FCL_TARGET
