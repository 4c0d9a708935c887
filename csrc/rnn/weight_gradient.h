// The gradients of the weights: at each point, the transformed frames times the transformed
// gradients of the gates, summed over many tiles and then transformed back to taps.
#pragma once

#include "rnn/waves.h"
#include "rnn/weights.h"

namespace fcl::FCL_TARGET {

// Holds the history of transformed tiles, whose newest rows the frame's gradient also reads.
class WeightGradient {
 public:
  WeightGradient(const Engine& engine, const Gradients& gradients, Workspace& workspace)
      : engine_(engine),
        waves_(engine),
        plan_(engine.plan),
        planes_{gradients.weight_hh.data ? 0 : engine.hidden_planes,
                engine.hidden_planes + (gradients.weight_ih.data ? engine.input_planes : 0)},
        frames_(workspace, plan_.teams, plan_.points, plan_.history_rows,
                planes_.size() > 0 ? engine.frame_channels : 0, kGradientChunk),
        grad_gates_(workspace, plan_.teams, plan_.points, plan_.history_rows,
                    engine.hidden_planes * kBlockFloats, plan_.chunk),
        teams_(allocate<Team>(workspace, plan_.teams)),
        to_taps_(Transform::of<&Winograd::filter, Direction::kFromPoints>(engine.layer, plan_)) {
    for (Index team = 0; team < plan_.teams; ++team) {
      teams_[team] = {{gradients.weight_hh, gradients.weight_ih}, false, 0};
      for (View<float, 3>& total : teams_[team].totals) {
        if (team > 0 && total.data) total.data = allocate<float>(workspace, count(total));
      }
    }
  }

  // The frame's planes whose weights want a gradient.
  Range planes() const { return planes_; }
  const PointMatrices& frames() const { return frames_; }
  const PointMatrices& grad_gates() const { return grad_gates_; }

  // A wave's rows are written between make_room() and record().
  void make_room(Index wave) {
    for (Index team = 0; team < plan_.teams; ++team) {
      if (teams_[team].rows + waves_.tiles_of(team, wave).size() > plan_.history_rows)
        return take_in_history();
    }
  }
  Row row_of(const Run& run) const {
    return {run.first.owner, teams_[run.first.owner].rows + run.first.index};
  }
  void record(Index wave) {
    for (Index team = 0; team < plan_.teams; ++team)
      teams_[team].rows += waves_.tiles_of(team, wave).size();
  }

  void finish() {
    take_in_history();
    for (int which = 0; which < 2; ++which) {
      const View<float, 3>& total = teams_[0].totals[which];
      if (!total.data) continue;
      if (!teams_[0].has_totals) __builtin_memset(total.data, 0, count(total) * sizeof(float));
      engine_.parallel(plan_.teams > 1 ? plan_.threads : 0, [&](Index part, Index) {
        const Range entries = nth_part({0, count(total)}, part, plan_.threads);
        for (Index team = 1; team < plan_.teams; ++team) {
          if (!teams_[team].has_totals) continue;
          const float* other = teams_[team].totals[which].data;
          for (Index entry = entries.begin; entry < entries.end; ++entry)
            total.data[entry] += other[entry];
        }
      });
    }
  }

 private:
  struct Team {
    View<float, 3> totals[2];  // weight_hh, then weight_ih.
    bool has_totals;
    Index rows;  // In its history.
  };

  static Index count(const View<float, 3>& array) {
    return array.size[0] * array.size[1] * array.size[2];
  }

  void take_in_history() {
    constexpr Index chunk_planes = kGradientChunk / kLanes;
    const Index first_chunk = planes_.begin / chunk_planes;
    const Index chunks = planes_.size() > 0 ? ceil_div(planes_.end, chunk_planes) - first_chunk : 0;
    const Index team_items = engine_.hidden_planes * chunks;
    engine_.parallel(plan_.teams * team_items, [&](Index item, Index worker) {
      const Index first_plane = (first_chunk + item % chunks) * chunk_planes;
      const Range planes{max(first_plane, planes_.begin),
                         min(first_plane + chunk_planes, planes_.end)};
      add_block(item / team_items, item % team_items / chunks, planes, engine_.scratch(worker));
    });
    for (Index team = 0; team < plan_.teams; ++team) {
      teams_[team].has_totals |= teams_[team].rows > 0;
      teams_[team].rows = 0;
    }
  }

  void add_block(Index team, Index gate_plane, Range planes, const Scratch& scratch) const {
    const Row first_row{team, 0};
    const Index rows = teams_[team].rows;
    const Index channels = min(planes.end * kLanes, engine_.frame_channels) - planes.begin * kLanes;
    if (rows == 0) return;
    multiply_at_points<true>(
        {frames_.at(first_row, planes.begin * kLanes), frames_.row_stride(),
         grad_gates_.at(first_row, gate_plane * kBlockFloats), grad_gates_.row_stride(),
         scratch.sums, channels, rows, kGates, false},
        {frames_.point_stride(), grad_gates_.point_stride(), engine_.sums_stride}, plan_.points);
    for (Index plane = planes.begin; plane < planes.end; ++plane) {
      add_plane(team, gate_plane, plane,
                scratch.sums + (plane - planes.begin) * kLanes * kBlockFloats, scratch);
    }
  }

  void add_plane(Index team, Index gate_plane, Index frame_plane, const float* sums,
                 const Scratch& scratch) const {
    const Index taps = engine_.layer.taps;
    const auto square_of = [&](int gate) {
      return weight_square(engine_, teams_[team].totals[0], teams_[team].totals[1], gate,
                           gate_plane, frame_plane);
    };
    const Index channels = square_of(0).frame_channels;
    for (Index channel = 0; channel < channels; ++channel) {
      to_taps_({sums + channel * kBlockFloats, engine_.sums_stride},
               {scratch.elements + channel * taps * kBlockFloats, kBlockFloats}, kGates,
               scratch.transform);
    }
    for (int gate = 0; gate < kGates; ++gate) {
      const auto square = square_of(gate);
      write_columns({square.data, square.gate_channels, square.stride[0], channels * taps, 1},
                    scratch.elements + gate * kLanes, kBlockFloats, teams_[team].has_totals);
    }
  }

  const Engine& engine_;
  const Waves waves_;
  const Plan& plan_;
  const Range planes_;
  const PointMatrices frames_, grad_gates_;
  Team* const teams_;
  const Transform to_taps_;
};

}  // namespace fcl::FCL_TARGET
