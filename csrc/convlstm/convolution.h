// The frame's convolution with the weights, a wave of tiles at a time: transform the frame; then,
// for each block of tiles and plane of channels, multiply and hand the sums on while in cache.
#pragma once

#include "convlstm/weights.h"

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
  Convolution(const Engine& engine, WeightNorms norms, Workspace& workspace)
      : input(workspace, engine.layer.batch, engine.input_planes, engine.layer.pixels),
        engine_(engine),
        norms_(norms),
        frame_(workspace, engine.plan, engine.plan.wave_rows, engine.frame_channels,
               engine.plan.chunk),
        weights_(engine, workspace, false, kGates * engine.hidden_planes),
        to_outputs_(
            Transform::of<&Winograd::output, Direction::kFromPoints>(engine.layer, engine.plan)) {}

  const Planes input;  // The caller fills it.

  // Of all the frames so far.
  double exposure() const {
    Peak hidden_peak, input_peak;
    for (Index worker = 0; worker < engine_.plan.threads; ++worker) {
      hidden_peak.include(Floats(engine_.scratch(worker).hidden_peak.bits));
      input_peak.include(Floats(engine_.scratch(worker).input_peak.bits));
    }
    return exposure_of(hidden_peak, input_peak, norms_);
  }

  // Calls take(sums, plane) for all tiles of the engine's listed samples, and stops if is_safe()
  // says that the exposure is too large. hidden_of(sample) is the first plane of the sample's h.
  template <class HiddenOf, class IsSafe, class Take>
  bool run(Index waves, bool skip_hidden, const HiddenOf& hidden_of, const IsSafe& is_safe,
           const Take& take) {
    const Index first_input = engine_.first_input_plane;
    const Range planes{skip_hidden ? first_input : 0, first_input + engine_.input_planes};
    for (Index wave = 0; wave < waves; ++wave) {
      engine_.for_each_share(wave,
                             [&](Index, const Run& run, Index part, Index parts, Index worker) {
                               engine_.transform_frame(run.tiles, nth_part(planes, part, parts),
                                                       hidden_of, input, frame_, run.first, worker);
                             });
      if (!is_safe()) return false;
      if (planes.size() > 0) weights_.prepare();
      engine_.for_each_product(
          wave, {0, engine_.hidden_planes}, [&](const Run& run, Index plane, Index worker) {
            weights_.multiply(frame_, run.first, run.tiles.size(), plane, planes.begin * kLanes,
                              worker);
            take(GateSums(engine_, to_outputs_, run.tiles, engine_.scratch(worker)), plane);
          });
    }
    return true;
  }

 private:
  const Engine& engine_;
  const WeightNorms norms_;
  const PointMatrices frame_;
  Weights weights_;
  const Transform to_outputs_;
};

}  // namespace fcl::FCL_TARGET
