// The gradient of the frame [h, x]: the gates' transformed gradients times the weights, transformed
// back to patches, which overlap and are added up.
#pragma once

#include "rnn/weight_gradient.h"

namespace fcl::FCL_TARGET {

class FrameGradient {
 public:
  FrameGradient(const Engine& engine, const WeightGradient& history, bool with_input,
                Workspace& workspace)
      : planes(workspace, engine.layer.batch,
               engine.hidden_planes + (with_input ? engine.input_planes : 0), engine.layer.pixels),
        engine_(engine),
        layer_(engine.layer),
        plan_(engine.plan),
        waves_(engine),
        history_(history),
        weights_(engine, workspace, true, planes.count()),
        patches_(allocate<float>(workspace, weights_.blocks() * plan_.teams * plan_.wave_rows *
                                                plan_.points * kBlockFloats)),
        to_patch_(Transform::of<&Winograd::data, Direction::kFromPoints>(layer_, plan_)) {}

  const Planes planes;

  // Adds what the wave that is newest in the history contributes.
  void add_wave(Index wave, bool skip_hidden) {
    if (skip_hidden && planes.count() == engine_.hidden_planes) return;
    const Range blocks{skip_hidden ? engine_.hidden_planes / kBlockVectors : 0, weights_.blocks()};
    multiply(wave, blocks);
    add_patches(wave, blocks);
  }

 private:
  float* patch_of(Index team, Index block, Index row) const {
    const Index patch = (team * weights_.blocks() + block) * plan_.wave_rows + row;
    return patches_ + patch * plan_.points * kBlockFloats;
  }

  void multiply(Index wave, Range blocks) {
    weights_.prepare();
    waves_.for_each_product(wave, blocks, [&](const Run& run, Index block, Index worker) {
      const Scratch& scratch = engine_.scratch(worker);
      weights_.multiply(history_.grad_gates(), history_.row_of(run), run.tiles.size(), block, 0,
                        worker);
      for (Index row = 0; row < run.tiles.size(); ++row) {
        to_patch_({scratch.sums + row * kBlockFloats, engine_.sums_stride},
                  {patch_of(run.first.owner, block, run.first.index + row), kBlockFloats},
                  weights_.vectors_in(block), scratch.transform);
      }
    });
  }

  // Patches overlap, so each line of the batch has one owner, which adds to it in order of tiles.
  void add_patches(Index wave, Range blocks) {
    Index turns = 1;  // Within a team's lines, this many owners take turns.
    while (plan_.teams * blocks.size() * turns < plan_.threads) turns *= 2;
    const Range all_lines{0, engine_.active_samples() * layer_.map[0] * layer_.map[1]};
    engine_.parallel(plan_.teams * blocks.size() * turns, [&](Index item, Index) {
      const Index block = blocks.begin + item / turns % blocks.size();
      const Owner owner{nth_part(all_lines, item / turns / blocks.size(), plan_.teams),
                        item % turns, turns};
      Engine::with_count(weights_.vectors_in(block), [&](auto vectors) FCL_LAMBDA {
        for (Index team = 0; team < plan_.teams; ++team) {
          add_owned_lines<decltype(vectors){}>(waves_.tiles_of(team, wave),
                                               patch_of(team, block, 0), block, owner);
        }
      });
    });
  }

  struct Owner {
    Range lines;
    Index turn, turns;

    bool owns(Index line) const {
      return line >= lines.begin && line < lines.end && (line & (turns - 1)) == turn;
    }
  };

  template <int Vectors>
  void add_owned_lines(Range tiles, const float* patches, Index block, const Owner owner) const {
    const Index lines = layer_.map[0] * layer_.map[1], width = layer_.map[2],
                stride = planes.stride();
    // Only tiles of the samples that have an owned line can reach one.
    const Range near{max(tiles.begin, owner.lines.begin / lines * plan_.tiles),
                     min(tiles.end, ceil_div(owner.lines.end, lines) * plan_.tiles)};
    engine_.tiling.for_each_tile(near, [&](Index number, const Tile& tile) FCL_LAMBDA {
      const float* patch = patches + (number - tiles.begin) * plan_.points * kBlockFloats;
      const Index line_points = plan_.axis[2].points * tile.count;
      float* first_plane = planes.at(engine_.sample_of(tile), block * kBlockVectors);
      engine_.tiling.for_each_patch_line(tile, [&](Index first_point, Index line,
                                                   const Index* columns) FCL_LAMBDA {
        if (line == kOutside || !owner.owns(tile.slot * lines + line)) return;
        for (Index point = 0; point < line_points; ++point) {
          if (columns[point] == kOutside) continue;
          const float* from = patch + (first_point + point) * kBlockFloats;
          float* to = first_plane + (line * width + columns[point]) * kLanes;
          unroll<Vectors>([&](auto vector) FCL_LAMBDA {
            store(to + vector * stride, load(to + vector * stride) + load(from + vector * kLanes));
          });
        }
      });
    });
  }

  const Engine& engine_;
  const Layer& layer_;
  const Plan& plan_;
  const Waves waves_;
  const WeightGradient& history_;
  Weights weights_;
  float* const patches_;  // (teams, blocks, tiles of a wave, points, one block)
  const Transform to_patch_;
};

}  // namespace fcl::FCL_TARGET
