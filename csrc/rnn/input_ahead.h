// Convolves x for a span of steps at once, ahead of the recurrence. When a step has few tiles, its
// time goes into reading the weights, and this reads those of x once a span.
#pragma once

#include "rnn/convolution.h"
#include "rnn/exposure.h"

namespace fcl::FCL_TARGET {

// Its samples are the layer's, at each turn of the span.
class InputAhead {
 public:
  InputAhead(const Layer& layer, const Schedule& schedule, Workspace& workspace)
      : layer_(layer),
        span_layer_(input_part(layer, schedule.span)),
        engine_(span_layer_, schedule.ahead, workspace),
        convolution_(engine_, workspace) {}

  void read(Index first_turn, ExposureMeter& meter) {
    const auto turn_of = [&](Index sample) { return first_turn + sample / layer_.batch; };
    const auto is_present = [&](Index sample) {
      return turn_of(sample) < layer_.steps &&
             has_frame(layer_, step_at(layer_, turn_of(sample)), sample % layer_.batch);
    };
    engine_.for_each_stretch([&](Index sample, Range pixels) {
      if (!is_present(sample)) return;
      const Index step = step_at(layer_, turn_of(sample));
      convolution_.input.read(sample, pixels, frame_of(layer_.input, step, sample % layer_.batch));
      meter.watch_input(convolution_.input, sample, pixels);
    });
    engine_.list_samples(is_present);
  }

  void convolve(const Planes& convolved) {
    const auto no_hidden = [](Index) -> const float* { return nullptr; };
    convolution_.run(true, no_hidden,
                     [&](const GateSums& sums, Index plane) { keep(sums, plane, convolved); });
  }

 private:
  void keep(const GateSums& gate_sums, Index plane, const Planes& convolved) const {
    const Index gate_stride = engine_.hidden_planes * convolved.stride();
    gate_sums.for_each_tile([&](const Tile& tile, const auto& for_each_pixel) FCL_LAMBDA {
      float* const destination = convolved.at(engine_.sample_of(tile), plane);
      for_each_pixel([&](Index pixel, const float* sums) FCL_LAMBDA {
        unroll<kGates>([&](auto gate) FCL_LAMBDA {
          float* const own = destination + gate * gate_stride + pixel * kLanes;
          prefetch<Cache::kL2>(
              address_of(own, convolved.sample_stride()));  // A sample has few tiles.
          store(own, load(sums + gate * kLanes));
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
