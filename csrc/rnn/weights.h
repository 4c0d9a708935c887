// The weights in the Winograd domain, and products with them.
//
// They are transformed anew in every call, straight from the caller's arrays, so they can never
// be stale. Where keeping them does not pay, each chunk is made just before its use.
#pragma once

#include "rnn/engine.h"
#include "rnn/filter_lines.h"
#include "rnn/gemm.h"

namespace fcl::FCL_TARGET {

// The part of a weight array that joins one plane of a gate to one plane of the frame.
template <class T>
struct WeightSquare {
  T* data;
  Index gate_channels, frame_channels;  // At most kLanes each.
  const Index* stride;
};

template <class T>
WeightSquare<T> weight_square(const Engine& engine, const View<T, 3>& weight_hh,
                              const View<T, 3>& weight_ih, int gate, Index gate_plane,
                              Index frame_plane) {
  const bool is_hidden = frame_plane < engine.first_input_plane;
  const View<T, 3>& weight = is_hidden ? weight_hh : weight_ih;
  const Index hidden_channels = engine.layer.hidden_channels;
  const Index row = engine.layer.gates.position[gate] * hidden_channels + gate_plane * kLanes;
  const Index column = (is_hidden ? frame_plane : frame_plane - engine.first_input_plane) * kLanes;
  return {weight.data + row * weight.stride[0] + column * weight.stride[1],
          min<Index>(kLanes, hidden_channels - gate_plane * kLanes),
          min<Index>(kLanes, weight.size[1] - column), weight.stride};
}

// Forward, the depth is the frame's channels and a block is the four gates of one plane.
// Backward, the depth is (planes, gates, lanes) and the columns are the frame's first planes.
class Weights {
 public:
  Weights(const Engine& engine, Workspace& workspace, bool backward, Index vectors)
      : engine_(engine),
        plan_(engine.plan),
        backward_(backward),
        vectors_(vectors),
        depth_(backward ? engine.hidden_planes * kBlockFloats : engine.frame_channels),
        chunks_(ceil_div(depth_, plan_.chunk)),
        point_stride_(spread(plan_.chunk * kBlockFloats)),
        lines_(engine.layer, plan_),
        slot_floats_((plan_.keep_weights ? plan_.points : lines_.points) * point_stride_),
        taps_floats_((plan_.keep_weights ? kLanes : plan_.chunk) * engine.layer.taps *
                     kBlockFloats),
        taps_(allocate<float>(workspace, plan_.threads * taps_floats_)),
        data_(allocate<float>(
            workspace, (plan_.keep_weights ? blocks() * chunks_ : plan_.threads) * slot_floats_)) {}

  Index blocks() const { return ceil_div(vectors_, kBlockVectors); }
  Index vectors_in(Index block) const {
    return min<Index>(kBlockVectors, vectors_ - block * kBlockVectors);
  }

  // Call it before multiply(); only the first call does anything.
  void prepare() {
    if (!plan_.keep_weights || prepared_) return;
    prepared_ = true;
    const Index depth_planes = ceil_div(depth_, kLanes);
    engine_.parallel(blocks() * depth_planes, [&](Index item, Index worker) {
      const Index block = item / depth_planes, first = item % depth_planes * kLanes;
      const Range depth{first, min(first + kLanes, depth_)};
      const float* taps = pack_taps(block, depth, worker);
      for (Index line = 0; line < lines_.count; ++line) {
        float* const points = kept(block, first) + line * lines_.points * point_stride_;
        lines_.transform(line, taps, depth.size(), {points, point_stride_});
      }
    });
  }

  // Fills the worker's sums with some rows of `left` times a block, from `first_depth` on.
  void multiply(const PointMatrices& left, Row first_row, Index rows, Index block,
                Index first_depth, Index worker) const {
    if (first_depth == depth_) {
      for (Index point = 0; point < plan_.points; ++point) {
        __builtin_memset(engine_.scratch(worker).sums + point * engine_.sums_stride, 0,
                         rows * kBlockFloats * sizeof(float));
      }
      return;
    }
    for (Index chunk = first_depth / plan_.chunk; chunk < chunks_; ++chunk) {
      const Range depth = depth_of(chunk, first_depth);
      Product product{left.at(first_row, depth.begin),
                      left.row_stride(),
                      nullptr,
                      kBlockFloats,
                      engine_.scratch(worker).sums,
                      rows,
                      depth.size(),
                      vectors_in(block),
                      depth.begin > first_depth};
      const PointStrides strides{left.point_stride(), point_stride_, engine_.sums_stride};
      if (plan_.keep_weights) {
        product.right = kept(block, depth.begin);
        multiply_at_points<false>(product, strides, plan_.points);
        continue;
      }
      product.right = slot(worker);
      const float* taps = pack_taps(block, depth, worker);
      for (Index line = 0; line < lines_.count; ++line) {
        lines_.transform(line, taps, depth.size(), {slot(worker), point_stride_});
        multiply_at_points<false>(product, strides, lines_.points);
        product.left += lines_.points * strides.left;
        product.sums += lines_.points * strides.sums;
      }
    }
  }

 private:
  float* slot(Index index) const { return data_ + index * slot_floats_; }

  float* kept(Index block, Index depth) const {
    return slot(block * chunks_ + depth / plan_.chunk) + depth % plan_.chunk * kBlockFloats;
  }

  Range depth_of(Index chunk, Index first_depth) const {
    return {max(chunk * plan_.chunk, first_depth), min((chunk + 1) * plan_.chunk, depth_)};
  }

  // Copies some of a block's depth to the worker's (rows, taps, one block).
  const float* pack_taps(Index block, Range depth, Index worker) const {
    float* const packed = taps_ + worker * taps_floats_;
    const Index row_floats = engine_.layer.taps * kBlockFloats;
    for (Index first = depth.begin; first < depth.end; first += kLanes) {
      const Index count = min<Index>(kLanes, depth.end - first);
      for (Index vector = 0; vector < kBlockVectors; ++vector) {
        float* to = packed + (first - depth.begin) * row_floats + vector * kLanes;
        Index filled = 0;
        if (vector < vectors_in(block)) {
          prefetch_square(square_at(block, vector, min(first + kLanes, depth_ - 1) / kLanes));
          filled = read_taps(square_at(block, vector, first / kLanes), to);
        }
        for (Index unused = filled * engine_.layer.taps; unused < count * engine_.layer.taps;
             ++unused)
          store(to + unused * kBlockFloats, Floats{});
      }
    }
    return packed;
  }

  void prefetch_square(const WeightSquare<const float>& square) const {
    for (Index row = 0; row < square.gate_channels; ++row) {
      for (Index offset = 0; offset <= kLanes * engine_.layer.taps; offset += 16)
        prefetch<Cache::kL2>(address_of(square.data, row * square.stride[0] + offset));
    }
  }

  WeightSquare<const float> square_at(Index block, Index vector, Index depth_plane) const {
    const auto &weight_hh = engine_.layer.weight_hh, &weight_ih = engine_.layer.weight_ih;
    if (!backward_) return weight_square(engine_, weight_hh, weight_ih, vector, block, depth_plane);
    return weight_square(engine_, weight_hh, weight_ih, depth_plane % kGates, depth_plane / kGates,
                         block * kBlockVectors + vector);
  }

  // Fills one vector of each block, and returns the number of rows.
  Index read_taps(const WeightSquare<const float>& square, float* to) const {
    const Index taps = engine_.layer.taps;
    const Index gate_stride = square.stride[0], frame_stride = square.stride[1],
                tap_stride = square.stride[2];
    const Index rows = backward_ ? square.gate_channels : square.frame_channels;
    const auto read = [](const Strip<const float>& strip, float* first, Index step) {
      read_columns(strip, [=](Index column, Floats values)
                              FCL_LAMBDA { store(first + column * step, values); });
    };
    if (backward_) {
      for (Index row = 0; row < rows; ++row) {
        read({square.data + row * gate_stride, square.frame_channels, frame_stride, taps,
              tap_stride},
             to + row * taps * kBlockFloats, kBlockFloats);
      }
    } else if (frame_stride == taps && tap_stride == 1) {
      read({square.data, square.gate_channels, gate_stride, rows * taps, 1}, to, kBlockFloats);
    } else {
      for (Index tap = 0; tap < taps; ++tap) {
        read(
            {square.data + tap * tap_stride, square.gate_channels, gate_stride, rows, frame_stride},
            to + tap * kBlockFloats, taps * kBlockFloats);
      }
    }
    return rows;
  }

  const Engine& engine_;
  const Plan& plan_;
  const bool backward_;
  const Index vectors_, depth_, chunks_, point_stride_;
  const FilterLines lines_;
  const Index slot_floats_, taps_floats_;
  float* const taps_;
  float* const data_;
  bool prepared_ = false;
};

}  // namespace fcl::FCL_TARGET
