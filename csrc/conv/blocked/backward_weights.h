// The weights' gradient: at each point, the transformed patches times the transformed gradient of
// the output, summed over many tiles and then transformed back to taps.
#pragma once

#include "conv/blocked/taps.h"
#include "conv/blocked/waves.h"
#include "conv/partial_gradients.h"

namespace fcl::FCL_TARGET::conv::blocked {

// Where sums go. The first to arrive overwrite it.
struct GradientTarget {
  WeightGradients gradients;
  bool has_sums;
};

// Holds the *history* of transformed tiles, whose newest rows the data's gradient also reads.
class BackwardWeights {
 public:
  BackwardWeights(const Engine& engine, GradientTarget& target, Workspace& workspace)
      : blocks(
            engine.blocks_where([&](int source) { return target.gradients.weight[source].data; })),
        patches(engine.source_matrices(workspace, blocks.size() ? engine.plan.teams : 0,
                                       engine.plan.history_rows,
                                       max<Index>(kGradientRows / kLanes / engine.folded_taps, 1))),
        grad_outputs(workspace, {engine.plan.teams, engine.gemm_points, engine.plan.history_rows,
                                 engine.output_rows, engine.plan.kc_blocks, kLanes}),
        engine_(engine),
        plan_(engine.plan),
        teams_(allocate<Team>(workspace, plan_.teams)),
        to_taps_(engine.geometry, plan_, Domain::kTaps, Direction::kFromPoints) {
    teams_[0] = {&target, 0, {}};
    for (Index team = 1; team < plan_.teams; ++team) {
      const GradientTarget own{allocate_like(workspace, target.gradients), false};
      teams_[team] = {make<GradientTarget>(workspace, own), 0, {}};
    }
  }

  const Range blocks;  // Of the sources whose weights want a gradient.
  const PointMatrices patches, grad_outputs;

  // A wave's rows are written between make_room() and record().
  void make_room(const Wave& wave) {
    for (Index team = 0; team < plan_.teams; ++team) {
      if (teams_[team].rows + wave.of_team(team).count > plan_.history_rows)
        return take_in_history();
    }
  }
  Row row_of(const WaveRows& rows) const {
    return {rows.first.owner, teams_[rows.first.owner].rows + rows.first.index};
  }
  void record(const Wave& wave, const Sources& sources) {
    for (Index number = 0; number < plan_.teams; ++number) {
      Team& team = teams_[number];
      const WaveRows rows = wave.of_team(number);
      team.rows += rows.count;
      for (int source = 0; source < kSources; ++source) {
        if (needs_source(rows.tiles, rows.count, sources, source))
          team.rows_with[source] = team.rows;
      }
    }
  }

  void finish() {
    take_in_history();
    GradientTarget& target = *teams_[0].target;
    for (int source = 0; source < kSources; ++source) {
      const View<float, 3>& total = target.gradients.weight[source];
      for (Index part = 0; total.data && part < engine_.problem.shape.parts; ++part) {
        const Index first = engine_.problem.first_row[part], count = engine_.problem.shape.channels;
        if (!target.has_sums) {
          __builtin_memset(total.data + first * row_floats(total), 0,
                           count * row_floats(total) * sizeof(float));
        }
        add_rows(total, {first, first + count}, plan_.teams - 1, plan_.threads, [&](Index index) {
          const GradientTarget& other = *teams_[index + 1].target;
          return other.has_sums ? other.gradients.weight[source].data : nullptr;
        });
      }
    }
    target.has_sums = true;
  }

 private:
  struct Team {
    GradientTarget* target;
    Index rows;                 // In its history.
    Index rows_with[kSources];  // After these, a source's rows are all zeros.
  };

  // Of the sums. The direct algorithm has a row for each tap of each channel.
  Index row_stride() const { return plan_.is_direct ? kPanelFloats : engine_.sums_stride; }

  void take_in_history() {
    const Index first_chunk = blocks.begin / patches.chunk_blocks;
    const Index chunks =
        blocks.size() ? ceil_div(blocks.end, patches.chunk_blocks) - first_chunk : 0;
    const Index team_items = ceil_div(engine_.output_rows, kPanelVectors) * chunks;
    parallel_for(plan_.teams * team_items, plan_.threads, [&](Index item, Index worker) {
      const Index number = item / team_items,
                  first_row = item % team_items / chunks * kPanelVectors;
      const Team& team = teams_[number];
      if (team.rows == 0) return;
      const Index first = (first_chunk + item % chunks) * patches.chunk_blocks;
      const Range chunk{max(first, blocks.begin), min(patches.chunk_end(first), blocks.end)};
      const Range rows{first_row, min(first_row + kPanelVectors, engine_.output_rows)};
      Index middle = chunk.end;  // One GEMM serves both sources if it can.
      if (team.rows_with[0] != team.rows_with[1])
        middle = min(max(engine_.first_blocks, chunk.begin), chunk.end);
      add_blocks(number, rows, {chunk.begin, middle}, engine_.scratch(worker));
      add_blocks(number, rows, {middle, chunk.end}, engine_.scratch(worker));
    });
    for (Index number = 0; number < plan_.teams; ++number) {
      Team& team = teams_[number];
      team.target->has_sums |= team.rows > 0;
      team = {team.target, 0, {}};
    }
  }

  void add_blocks(Index team, Range output_rows, Range some, const Scratch& scratch) const {
    if (some.size() == 0) return;
    const GradientTarget& target = *teams_[team].target;
    const Index tiles = teams_[team].rows_with[engine_.source_of(some.begin)];
    const Index sum_rows = engine_.depth_of(some);
    if (tiles > 0) {
      gemm_transposed({patches.at({team, 0}, some.begin), patches.row_stride,
                       grad_outputs.at({team, 0}, output_rows.begin), grad_outputs.row_stride,
                       scratch.sums, sum_rows, tiles, output_rows.size(), false, row_stride()},
                      {patches.point_stride, grad_outputs.point_stride, kPanelFloats},
                      engine_.gemm_points);
    } else if (target.has_sums) {
      return;
    } else {
      __builtin_memset(scratch.sums, 0, sum_rows * row_stride() * sizeof(float));
    }
    for (Index block = some.begin; block < some.end; ++block) {
      const float* const sums =
          scratch.sums + (block - some.begin) * patches.block_floats * row_stride();
      add_taps(target, output_rows, block, sums, scratch);
    }
  }

  void add_taps(const GradientTarget& target, Range output_rows, Index block, const float* sums,
                const Scratch& scratch) const {
    const Index taps = engine_.geometry.taps;
    const auto square_of = [&](Index row) {
      return weight_square(engine_, target.gradients.weight, row, block);
    };
    const Index inputs = square_of(output_rows.begin).inputs;
    const Index stride = (plan_.is_direct ? engine_.lanes_of(block) : 1) * kPanelFloats;
    for (Index input = 0; input < inputs; ++input) {
      to_taps_({sums + input * row_stride(), stride},
               {scratch.elements + input * taps * kPanelFloats, kPanelFloats}, output_rows.size(),
               scratch.transform);
    }
    for (Index vector = 0; vector < output_rows.size(); ++vector) {
      const auto square = square_of(output_rows.begin + vector);
      write_columns({square.data, square.outputs, square.stride[0], inputs * taps, 1},
                    scratch.elements + vector * kLanes, kPanelFloats, target.has_sums);
    }
  }

  const Engine& engine_;
  const Plan& plan_;
  Team* const teams_;
  const Transform to_taps_;
};

}  // namespace fcl::FCL_TARGET::conv::blocked
