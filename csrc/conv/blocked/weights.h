// The weights as the right operands of GEMMs, and the GEMMs with them.
//
// Where keeping them packed does not pay, each chunk is packed just before its use.
#pragma once

#include "conv/blocked/taps.h"
#include "conv/winograd/filter_lines.h"

namespace fcl::FCL_TARGET::conv::blocked {

// Forward, the depth is the sources' blocks and the columns are the output's rows. Backward it is
// the other way round, and the direct algorithm has one GEMM for each tap.
class Weights {
 public:
  Weights(const Engine& engine, bool backward, Range columns, Memory memory)
      : engine_(engine),
        plan_(engine.plan),
        cache_(memory.weights),
        backward_(backward),
        folds_taps_(plan_.is_direct && !backward),
        columns_(columns),
        panel_vectors_(panel_vectors(engine.problem.shape, backward)),
        depth_blocks_(backward ? engine.output_rows : engine.blocks),
        chunks_(ceil_div(depth_blocks_, plan_.kc_blocks)),
        points_(folds_taps_ ? 1 : plan_.points),
        block_floats_(plan_.points / points_ * kLanes * kPanelFloats),
        point_stride_(spread(plan_.kc_blocks * block_floats_)),
        lines_(engine.geometry, plan_, memory.workspace),
        by_lines_(!plan_.keep_weights && !folds_taps_),
        chunk_floats_((by_lines_ ? lines_.points : points_) * point_stride_),
        taps_floats_((by_lines_ ? plan_.kc_blocks : 1) * kLanes * engine.geometry.taps *
                     kPanelFloats),
        taps_(allocate<float>(memory.workspace, plan_.threads * taps_floats_)),
        data_(plan_.keep_weights
                  ? nullptr
                  : allocate<float>(memory.workspace, plan_.threads * chunk_floats_)) {}

  Index panels() const { return ceil_div(columns_.size(), panel_vectors_); }
  Index panel_of(Index column) const { return (column - columns_.begin) / panel_vectors_; }
  Range columns_of(Index panel) const {
    const Index first = columns_.begin + panel * panel_vectors_;
    return {first, min(first + panel_vectors_, columns_.end)};
  }

  // Call it before multiply() or kept().
  void prepare() {
    if (data_) return;
    PackedWeights& packed = cache_.find(key(), panels() * chunks_ * chunk_floats_);
    data_ = packed.data;
    constexpr Index kItemBlocks = 4;  // A few pages of each point, so that few are shared.
    const Index panel_items = ceil_div(depth_blocks_, kItemBlocks);
    pack_together(packed, panels() * panel_items, plan_.threads, [&](Index item, Index worker) {
      const Index panel = item / panel_items, first = item % panel_items * kItemBlocks;
      for (Index block = first; block < min(first + kItemBlocks, depth_blocks_); ++block) {
        pack_block(panel, block, kept(panel, block), worker);
      }
    });
  }

  // The rows of one block at the first point.
  float* kept(Index panel, Index block) const {
    return data_ + (panel * chunks_ + block / plan_.kc_blocks) * chunk_floats_ +
           block % plan_.kc_blocks * block_floats_;
  }

  // Fills the worker's sums with some rows of `left` times a panel, over some blocks of the depth.
  void multiply(const PointMatrices& left, Row first_row, Index rows, Index panel, Range depth,
                Index worker) const {
    float* const sums = engine_.scratch(worker).sums;
    if (depth.size() == 0) __builtin_memset(sums, 0, rows * engine_.sums_stride * sizeof(float));
    const PointStrides strides{left.points == 1 ? 0 : left.point_stride, point_stride_,
                               kPanelFloats};
    for (Index block = depth.begin; block < depth.end; block = left.chunk_end(block)) {
      const Range chunk{block, min(left.chunk_end(block), depth.end)};
      float* const right = plan_.keep_weights ? kept(panel, block) : data_ + worker * chunk_floats_;
      Gemm product{left.at(first_row, block),
                   left.row_stride,
                   right,
                   kPanelFloats,
                   sums,
                   rows,
                   backward_ ? chunk.size() * kLanes : engine_.depth_of(chunk),
                   columns_of(panel).size(),
                   block > depth.begin,
                   engine_.sums_stride};
      if (!by_lines_) {
        for (Index next = block; !plan_.keep_weights && next < chunk.end; ++next) {
          pack_block(panel, next, right + (next - block) * block_floats_, worker);
        }
        gemm(product, strides, points_);
        continue;
      }
      const float* const taps = gather_taps(panel, chunk, worker);
      for (Index line = 0; line < lines_.count; ++line) {
        lines_.transform(line, taps, product.depth, product.vectors, {right, point_stride_});
        gemm(product, strides, lines_.points);
        product.left += lines_.points * strides.left;
        product.sums += lines_.points * strides.sums;
      }
    }
  }

 private:
  PackingKey key() const {
    PackingKey key = packing_key(engine_.problem, kLanes, backward_);
    for (int axis = 0; axis < kAxes; ++axis) key.algorithm[axis] = plan_.axis[axis].algorithm;
    key.kc_blocks = plan_.kc_blocks;
    key.first_column = columns_.begin;
    key.columns = columns_.size();
    key.panel_vectors = panel_vectors_;
    return key;
  }

  Index lanes_of(Index block) const { return backward_ ? kLanes : engine_.lanes_of(block); }

  void pack_block(Index panel, Index block, float* to, Index worker) const {
    const float* const taps = gather_taps(panel, {block, block + 1}, worker);
    const Index stride = folds_taps_ ? lanes_of(block) * kPanelFloats : point_stride_;
    for (Index line = 0; line < lines_.count; ++line) {
      lines_.transform(line, taps, lanes_of(block), columns_of(panel).size(),
                       {to + line * lines_.points * stride, stride});
    }
  }

  // Copies some blocks of a panel to the worker's (channels, taps, one panel).
  const float* gather_taps(Index panel, Range depth, Index worker) const {
    float* const gathered = taps_ + worker * taps_floats_;
    const Index taps = engine_.geometry.taps;
    const Range columns = columns_of(panel);
    const auto square_at = [&](Index column, Index block) {
      return weight_square(engine_, engine_.problem.weight, backward_ ? block : column,
                           backward_ ? column : block);
    };
    for (Index block = depth.begin; block < depth.end; ++block) {
      for (Index vector = 0; vector < columns.size(); ++vector) {
        float* const to =
            gathered + (block - depth.begin) * kLanes * taps * kPanelFloats + vector * kLanes;
        prefetch_square(square_at(columns.begin + vector, min(block + 1, depth_blocks_ - 1)), taps);
        const Index filled =
            read_taps(square_at(columns.begin + vector, block), taps, backward_, to);
        for (Index unused = filled * taps; unused < lanes_of(block) * taps; ++unused) {
          store(to + unused * kPanelFloats, Floats{});
        }
      }
    }
    return gathered;
  }

  const Engine& engine_;
  const Plan& plan_;
  WeightCache& cache_;
  const bool backward_, folds_taps_;
  const Range columns_;
  const Index panel_vectors_, depth_blocks_, chunks_, points_, block_floats_, point_stride_;
  const FilterLines lines_;
  const bool by_lines_;  // Each line of points is multiplied as soon as it is packed.
  const Index chunk_floats_, taps_floats_;
  float* const taps_;
  float* data_;  // (panels, chunks, points, depth, one panel), or one chunk for each worker.
};

}  // namespace fcl::FCL_TARGET::conv::blocked
