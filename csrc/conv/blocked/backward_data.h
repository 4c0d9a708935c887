// The sources' gradient: the transformed gradient of the output times the weights, transformed
// back to patches, which overlap and are added up.
#pragma once

#include "conv/blocked/backward_weights.h"
#include "conv/blocked/weights.h"

namespace fcl::FCL_TARGET::conv::blocked {

class BackwardData {
 public:
  BackwardData(const Engine& engine, const Request& request, const BackwardWeights& history,
               Memory memory)
      : engine_(engine),
        plan_(engine.plan),
        history_(history),
        weights_(engine, true,
                 engine.blocks_where([&](int source) { return request.data_gradient[source]; }),
                 memory),
        patch_floats_(plan_.points * kPanelFloats),
        patches_(allocate<float>(
            memory.workspace,
            patch_floats_ *
                (plan_.threads == 1 ? 1 : weights_.panels() * plan_.teams * plan_.wave_rows))),
        to_patch_(engine.geometry, plan_, Domain::kPatch, Direction::kFromPoints) {}

  // Adds what the wave that is newest in the history contributes.
  void add_wave(const Wave& wave, const Sources& gradients) {
    const Range blocks = engine_.blocks_where([&](int source) { return gradients.maps[source]; });
    if (blocks.size() == 0) return;
    const Range panels{weights_.panel_of(blocks.begin), weights_.panel_of(blocks.end - 1) + 1};
    weights_.prepare();
    wave.for_each_gemm(panels, [&](const WaveRows& rows, Index panel, Index worker) {
      const Scratch& scratch = engine_.scratch(worker);
      weights_.multiply(history_.grad_outputs, history_.row_of(rows), rows.count, panel,
                        {0, engine_.output_rows}, worker);
      for (Index row = 0; row < rows.count; ++row) {
        const bool is_alone = plan_.threads == 1;
        float* const patch =
            is_alone ? patches_ : patch_of(rows.first.owner, panel, rows.first.index + row);
        to_patch_({scratch.sums + row * engine_.sums_stride, kPanelFloats}, {patch, kPanelFloats},
                  weights_.columns_of(panel).size(), scratch.transform);
        if (is_alone) add_patch(rows.tiles[row], patch, panel, gradients, kOwnsAll);
      }
    });
    if (plan_.threads > 1) add_patches(wave, panels, gradients);
  }

 private:
  // Patches overlap, so each line of the maps has one owner, which adds to it in order of tiles.
  // Those that start in a range of the batch's pixels are dealt out among `ways` owners, line by
  // line.
  struct Owner {
    Range pixels;
    Index way, ways;
  };
  static constexpr Owner kOwnsAll{{0, -kOutside}, 0, 1};

  float* patch_of(Index team, Index panel, Index row) const {
    return patches_ + ((team * weights_.panels() + panel) * plan_.wave_rows + row) * patch_floats_;
  }

  // About where a team's tiles start, so that it mostly adds its own patches. Tiles that fell back
  // are not in row-major order, and the teams' ranges must still not overlap.
  Index first_pixel(const Wave& wave, Index team) const {
    if (team == plan_.teams) return kOwnsAll.pixels.end;
    const Index pixels = engine_.geometry.input_pixels;
    Index first = 0;
    for (Index earlier = 1; earlier <= team; ++earlier) {
      const Tile& tile = wave.first_tile(earlier);
      first =
          max(first, tile.slot * pixels + engine_.tiling.number_of(tile) * pixels / plan_.tiles);
    }
    return first;
  }

  void add_patches(const Wave& wave, Range panels, const Sources& gradients) const {
    Index ways = 1;
    while (plan_.teams * panels.size() * ways < plan_.threads) ways *= 2;
    parallel_for(plan_.teams * panels.size() * ways, plan_.threads, [&](Index item, Index) {
      const Index panel = panels.begin + item / ways % panels.size(),
                  own = item / ways / panels.size();
      const Owner owner{{first_pixel(wave, own), first_pixel(wave, own + 1)}, item % ways, ways};
      const Index pixels = engine_.geometry.input_pixels;
      for (Index team = 0; team < plan_.teams; ++team) {
        const WaveRows rows = wave.of_team(team);
        for (Index row = 0; row < rows.count && rows.tiles[row].slot * pixels < owner.pixels.end;
             ++row) {
          if ((rows.tiles[row].slot + 1) * pixels <= owner.pixels.begin) continue;
          add_patch(rows.tiles[row], patch_of(team, panel, row), panel, gradients, owner);
        }
      }
    });
  }

  void add_patch(const Tile& tile, const float* patch, Index panel, const Sources& gradients,
                 const Owner& owner) const {
    const Range columns = weights_.columns_of(panel);
    for (int source = 0; source < kSources; ++source) {
      const Maps* const maps = gradients.maps[source];
      const Range all = engine_.blocks_of(source);
      const Range blocks{max(columns.begin, all.begin), min(columns.end, all.end)};
      if (maps == nullptr) continue;
      with_vectors(blocks.size(), [&](auto vectors) FCL_LAMBDA {
        add_lines<decltype(vectors){}>(tile, patch + (blocks.begin - columns.begin) * kLanes,
                                       engine_.row_of(*maps, tile.slot, blocks.begin), maps->stride,
                                       owner);
      });
    }
  }

  template <int Vectors>
  void add_lines(const Tile& tile, const float* patch, float* rows, Index stride,
                 const Owner owner) const {
    const Index first_pixel = tile.slot * engine_.geometry.input_pixels;
    const Index width = engine_.geometry.axis[2].input, line_points = plan_.axis[2].points;
    const Mark* const marks = tile.marks;
    engine_.tiling.for_each_patch_line(tile, [&](Index first_point, Index line,
                                                 const Index* columns) FCL_LAMBDA {
      const Index start = first_pixel + line;
      if (start < owner.pixels.begin || start >= owner.pixels.end) return;
      if (owner.ways > 1 && (start / width & (owner.ways - 1)) != owner.way) return;
      for (Index point = 0; point < line_points; ++point) {
        if (columns[point] < 0 || (marks && marks[first_point + point] == Mark::kZero)) continue;
        const float* const from = patch + (first_point + point) * kPanelFloats;
        float* const to = rows + (line + columns[point]) * kLanes;
        unroll<Vectors>([&](auto vector) FCL_LAMBDA {
          store(to + vector * stride, load(to + vector * stride) + load(from + vector * kLanes));
        });
      }
    });
  }

  const Engine& engine_;
  const Plan& plan_;
  const BackwardWeights& history_;
  Weights weights_;
  const Index patch_floats_;
  float* const patches_;  // (teams, panels, tiles of a wave, points, one panel), or a single one.
  const Transform to_patch_;
};

}  // namespace fcl::FCL_TARGET::conv::blocked
