// Convolves x for a span of steps at once, ahead of the recurrence. When a step has few tiles, its
// time goes into reading the weights, and this reads those of x once a span.
#pragma once

#include "convlstm/convolution.h"

namespace fcl::FCL_TARGET {

// Its samples are the layer's, at each turn of the span.
class InputAhead {
 public:
  InputAhead(const Layer& layer, const Schedule& schedule, WeightNorms norms, Workspace& workspace)
      : layer_(layer),
        span_layer_(input_part(layer, schedule.span)),
        engine_(span_layer_, schedule.ahead, workspace),
        convolution_(engine_, norms, workspace) {}

  double exposure() const { return convolution_.exposure(); }

  // Fills `convolved` for the span from `first_turn` on, as long as is_safe().
  template <class IsSafe>
  bool run(Index first_turn, const Planes& convolved, const IsSafe& is_safe) {
    const auto turn_of = [&](Index sample) { return first_turn + sample / layer_.batch; };
    const auto is_present = [&](Index sample) {
      return turn_of(sample) < layer_.steps &&
             has_frame(layer_, step_at(layer_, turn_of(sample)), sample % layer_.batch);
    };
    engine_.for_each_stretch([&](Index sample, Range pixels) {
      if (!is_present(sample)) return;
      const Index step = step_at(layer_, turn_of(sample));
      convolution_.input.read(sample, pixels, frame_of(layer_.input, step, sample % layer_.batch));
    });
    const auto no_hidden = [](Index) -> const float* { return nullptr; };
    return convolution_.run(
        engine_.list_samples(is_present), true, no_hidden, is_safe,
        [&](const GateSums& sums, Index plane) { keep(sums, plane, convolved); });
  }

 private:
  void keep(const GateSums& gate_sums, Index plane, const Planes& convolved) const {
    const Index gate_stride = engine_.hidden_planes * convolved.stride();
    gate_sums.for_each_tile([&](const Tile& tile, const auto& for_each_pixel) FCL_LAMBDA {
      float* const destination = convolved.at(engine_.sample_of(tile), plane);
      for_each_pixel([&](Index pixel, const float* sums) FCL_LAMBDA {
        unroll<kGates>([&](auto gate) FCL_LAMBDA {
          store(destination + gate * gate_stride + pixel * kLanes, load(sums + gate * kLanes));
        });
      });
    });
  }

  const Layer& layer_;
  const Layer span_layer_;
  Engine engine_;
  Convolution convolution_;
};

}  // namespace fcl::FCL_TARGET
