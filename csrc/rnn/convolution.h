// The frame's convolution with the weights. For each run of tiles: transform the frame; then, for
// each plane of channels, multiply and hand the sums on while they are in cache.
#pragma once

#include "rnn/weights.h"

namespace fcl::FCL_TARGET {

// The gates' sums for some tiles and one plane, still at their points.
class GateSums {
 public:
  GateSums(const Engine& engine, const Transform& to_outputs, Range tiles, const Scratch& scratch)
      : engine_(engine), to_outputs_(to_outputs), tiles_(tiles), scratch_(scratch) {}

  // Calls body(tile, for_each_pixel), where for_each_pixel(visit) calls visit(pixel, sums) with
  // one block of sums for each of the tile's pixels.
  template <class Body>
  FCL_INLINE void for_each_tile(const Body& body) const {
    engine_.tiling.for_each_tile(tiles_, [&](Index number, const Tile& tile) FCL_LAMBDA {
      const float* outputs = scratch_.sums + (number - tiles_.begin) * kBlockFloats;
      PointsAhead next_sums(address_of(outputs, kBlockFloats), engine_.sums_stride,
                            engine_.plan.points);
      if (!to_outputs_.is_identity()) {
        to_outputs_({outputs, engine_.sums_stride}, {scratch_.elements, kBlockFloats}, kGates,
                    scratch_.transform);
        outputs = scratch_.elements;
      }
      body(tile, [&](const auto& visit) FCL_LAMBDA {
        engine_.tiling.for_each_output(tile, [&](Index output, Index pixel) FCL_LAMBDA {
          unroll<2>([&](auto) FCL_LAMBDA { next_sums.fetch<kBlockLines>(); });
          visit(pixel, outputs + output * kBlockFloats);
        });
      });
    });
  }

 private:
  const Engine& engine_;
  const Transform& to_outputs_;
  const Range tiles_;
  const Scratch& scratch_;
};

class Convolution {
 public:
  Convolution(const Engine& engine, Workspace& workspace)
      : input(workspace, engine.layer.batch, engine.input_planes, engine.layer.pixels),
        engine_(engine),
        plan_(engine.plan),
        frames_(workspace, plan_.threads, plan_.points, plan_.block_rows, engine.frame_channels,
                plan_.chunk),
        held_(allocate<HeldRun>(workspace, plan_.threads)),
        weights_(engine, workspace, false, kGates * engine.hidden_planes),
        to_outputs_(Transform::of<&Winograd::output, Direction::kFromPoints>(engine.layer, plan_)) {
  }

  const Planes input;  // The caller fills it.

  // Calls take(sums, plane) for all the engine's tiles. hidden_of(sample) is the first plane of the
  // sample's h.
  template <class HiddenOf, class Take>
  void run(bool skip_hidden, const HiddenOf& hidden_of, const Take& take) {
    const Index first_input = engine_.first_input_plane, all_tiles = engine_.active_tiles();
    const Range planes{skip_hidden ? first_input : 0, first_input + engine_.input_planes};
    const Index runs = ceil_div(all_tiles, plan_.block_rows);
    if (planes.size() > 0) weights_.prepare();
    for (Index worker = 0; worker < plan_.threads; ++worker) held_[worker].run = -1;
    engine_.parallel(runs * engine_.hidden_planes, [&](Index item, Index worker) {
      const Index run = item / engine_.hidden_planes, plane = item % engine_.hidden_planes;
      const Range tiles = nth_part({0, all_tiles}, run, runs);

      // Each worker transforms for itself, which costs less than waiting for another's results
      // and fetching them from its cache.
      if (held_[worker].run != run)
        engine_.transform_frame(tiles, planes, hidden_of, input, frames_, {worker, 0}, worker);
      held_[worker].run = run;
      weights_.multiply(frames_, {worker, 0}, tiles.size(), plane, planes.begin * kLanes, worker);
      take(GateSums(engine_, to_outputs_, tiles, engine_.scratch(worker)), plane);
    });
  }

 private:
  struct alignas(64) HeldRun {
    Index run;
  };

  const Engine& engine_;
  const Plan& plan_;
  const PointMatrices frames_;
  HeldRun* const held_;  // What each worker has in frames_.
  Weights weights_;
  const Transform to_outputs_;
};

}  // namespace fcl::FCL_TARGET
