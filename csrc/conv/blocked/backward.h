// The backward pass of one plan, which is the forward pass transposed. The output's gradient is
// transformed once for each wave, and serves both the data's gradient and the weights'.
#pragma once

#include "conv/blocked/backward_data.h"

namespace fcl::FCL_TARGET::conv::blocked {

class Backward {
 public:
  Backward(const Problem& problem, const Plan& plan, const Request& request, GradientTarget& target,
           Memory memory)
      : engine(problem, plan, true, memory.workspace),
        weights_(engine, target, memory.workspace),
        data_(engine, request, weights_, memory),
        to_points_(engine.geometry, engine.plan, Domain::kOutputs, Direction::kToPoints) {}

  const Engine engine;

  // A source that a tile leaves out adds nothing to the weights' gradient.
  void run(const Tile* tiles, Index count, const Maps& grad_output, const Sources& sources,
           const Sources& grad_sources) {
    for (Index number = 0; number < Wave::count(engine.plan, count); ++number) {
      const Wave wave(engine.plan, tiles, count, number);
      weights_.make_room(wave);
      wave.for_each_share([&](const WaveRows& rows, Index part, Index parts, Index worker) {
        const Row first_row = weights_.row_of(rows);
        const Range panels =
            nth_part({0, ceil_div(engine.output_rows, kPanelVectors)}, part, parts);
        for (Index panel = panels.begin; panel < panels.end; ++panel) {
          const Index first = panel * kPanelVectors;
          with_vectors(min<Index>(kPanelVectors, engine.output_rows - first),
                       [&](auto vectors) FCL_LAMBDA {
                         write_gradients<decltype(vectors){}>(rows, grad_output, first, first_row,
                                                              engine.scratch(worker));
                       });
        }
        engine.write_patches(rows.tiles, rows.count, nth_part(weights_.blocks, part, parts),
                             sources, false, weights_.patches, first_row, worker);
      });
      data_.add_wave(wave, grad_sources);
      weights_.record(wave, sources);
    }
  }

  void finish() { weights_.finish(); }

 private:
  template <int Vectors>
  void write_gradients(const WaveRows& rows, const Maps& grad_output, Index first, Row first_row,
                       const Scratch& scratch) const {
    const PointMatrices& matrices = weights_.grad_outputs;
    const Index stride = grad_output.stride;
    const bool is_direct = engine.plan.is_direct;
    float* row = matrices.at(first_row, first);
    for (const Tile* tile = rows.tiles; tile < rows.tiles + rows.count;
         ++tile, row += matrices.row_stride) {
      const float* const from = grad_output.at(tile->slot, first);
      float* const outputs = is_direct ? row : scratch.elements;
      PointsAhead next_row(address_of(row, matrices.row_stride), matrices.point_stride,
                           matrices.points);
      if (engine.tiling.outputs_on_map(*tile) < engine.tiling.outputs) {
        __builtin_memset(outputs, 0, engine.tiling.outputs * kPanelFloats * sizeof(float));
      }
      engine.tiling.for_each_output(*tile, [&](Index output, Index pixel, const Index*) FCL_LAMBDA {
        unroll<2>([&](auto) FCL_LAMBDA { next_row.fetch<kPanelLines>(); });
        unroll<Vectors>([&](auto vector) FCL_LAMBDA {
          store(outputs + output * kPanelFloats + vector * kLanes,
                load(from + vector * stride + pixel * kLanes));
        });
      });
      if (!is_direct)
        to_points_({outputs, kPanelFloats}, {row, matrices.point_stride}, Vectors,
                   scratch.transform);
    }
  }

  BackwardWeights weights_;
  BackwardData data_;
  const Transform to_points_;
};

}  // namespace fcl::FCL_TARGET::conv::blocked
