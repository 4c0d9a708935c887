// The gradients of the weights: at each point, the transformed frames times the transformed
// gradients of the gates, summed over many tiles and then transformed back to taps.
#pragma once

#include "convlstm/weights.h"

namespace fcl::FCL_TARGET {

class WeightGradient {
 public:
  WeightGradient(const Engine& engine, const Gradients& gradients, Workspace& workspace)
      : engine_(engine),
        splits_(engine.plan.history_splits),
        planes_{gradients.weight_hh.data ? 0 : engine.hidden_planes,
                engine.hidden_planes + (gradients.weight_ih.data ? engine.input_planes : 0)},
        totals_(allocate<Totals>(workspace, splits_)),
        to_taps_(
            Transform::of<&Winograd::filter, Direction::kFromPoints>(engine.layer, engine.plan)) {
    for (Index split = 0; split < splits_; ++split) {
      totals_[split] = {{gradients.weight_hh, gradients.weight_ih}};
      for (View<float, 3>& total : totals_[split].of) {
        if (split > 0 && total.data) total.data = allocate<float>(workspace, count(total));
      }
    }
  }

  // The frame's planes whose weights want a gradient.
  Range planes() const { return planes_; }

  void add(const PointMatrices& frames, const PointMatrices& grad_gates, Index rows) {
    if (planes_.size() == 0 || rows == 0) return;
    constexpr Index chunk_planes = kGradientChunk / kLanes;
    const Index first_chunk = planes_.begin / chunk_planes;
    const Index chunks = ceil_div(planes_.end, chunk_planes) - first_chunk;
    const Index splits = min(splits_, rows), items = engine_.hidden_planes * chunks;
    engine_.parallel(splits * items, [&](Index item, Index worker) {
      const Index split = item / items, gate_plane = item % items / chunks;
      const Index first_plane = (first_chunk + item % chunks) * chunk_planes;
      const Range planes{max(first_plane, planes_.begin),
                         min(first_plane + chunk_planes, planes_.end)};
      const Range tiles = nth_part({0, rows}, split, splits);
      const Index channels =
          min(planes.end * kLanes, engine_.frame_channels) - planes.begin * kLanes;
      const Scratch& scratch = engine_.scratch(worker);
      multiply_at_points<true>(
          {frames.at(tiles.begin, planes.begin * kLanes), frames.row_stride(),
           grad_gates.at(tiles.begin, gate_plane * kBlockFloats), grad_gates.row_stride(),
           scratch.sums, channels, tiles.size(), kGates, false},
          {frames.point_stride(), grad_gates.point_stride(), engine_.sums_stride},
          engine_.plan.points);
      for (Index plane = planes.begin; plane < planes.end; ++plane) {
        add_plane(split, gate_plane, plane,
                  scratch.sums + (plane - planes.begin) * kLanes * kBlockFloats, scratch);
      }
    });
    splits_begun_ = max(splits_begun_, splits);
  }

  void finish() const {
    for (int which = 0; which < 2; ++which) {
      const View<float, 3>& total = totals_[0].of[which];
      if (!total.data) continue;
      if (splits_begun_ == 0) __builtin_memset(total.data, 0, count(total) * sizeof(float));
      for (Index split = 1; split < splits_begun_; ++split) {
        const float* part = totals_[split].of[which].data;
        for (Index index = 0; index < count(total); ++index) total.data[index] += part[index];
      }
    }
  }

 private:
  struct Totals {
    View<float, 3> of[2];  // weight_hh, then weight_ih.
  };

  static Index count(const View<float, 3>& array) {
    return array.size[0] * array.size[1] * array.size[2];
  }

  void add_plane(Index split, Index gate_plane, Index frame_plane, const float* sums,
                 const Scratch& scratch) const {
    const Index taps = engine_.layer.taps;
    const auto square_of = [&](int gate) {
      return weight_square(engine_, totals_[split].of[0], totals_[split].of[1], gate, gate_plane,
                           frame_plane);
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
                    scratch.elements + gate * kLanes, kBlockFloats, split < splits_begun_);
    }
  }

  const Engine& engine_;
  const Index splits_;
  const Range planes_;
  Totals* const totals_;
  const Transform to_taps_;
  Index splits_begun_ = 0;
};

}  // namespace fcl::FCL_TARGET
