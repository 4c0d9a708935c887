// What the two layouts of a row have in common. The passes are written once, for either.
// plan.h explains rows, blocks and planes.
#pragma once

#include "crf/math/gemm.h"

namespace fcl::FCL_TARGET::crf {

// Some rows, and the steps to take in them. A plane holds a block's rows in the order of the steps,
// so that passes go straight through it.
struct Block {
  Range rows, samples;
  Index step_rows;  // How many rows a step visits.
  const Step* steps;
  Range positions;
};

// A bit for each of a row's samples.
using Samples = std::uint32_t;

// One row of one step.
struct Edge {
  const Step* step;
  Index row, node;
  Index place, above;       // Its offset in a plane, and its parent's.
  Index table;              // Its index in the transitions.
  Samples present, linked;  // Linked samples have the parent too. The others are roots.
};

enum class Direction { kUp, kDown };

// Goes through a block's rows in the order of a plane, or in the reverse.
template <Direction Way>
class Cursor {
  static constexpr int kSign = Way == Direction::kUp ? 1 : -1;

 public:
  FCL_INLINE Cursor(const Block& block, Index row_size)
      : first_row_(block.rows.begin),
        step_rows_(block.step_rows),
        row_size_(row_size),
        steps_(block.steps),
        position_(kSign > 0 ? block.positions.begin : block.positions.end - 1),
        end_(kSign > 0 ? block.positions.end : block.positions.begin - 1) {}

  FCL_INLINE bool is_done() const { return position_ == end_; }
  FCL_INLINE bool starts_step() const { return visited_ == 0; }
  FCL_INLINE const Step& step() const { return steps_[position_]; }

  // Without its table and its samples.
  FCL_INLINE Edge edge() const {
    const Index index = kSign > 0 ? visited_ : step_rows_ - 1 - visited_;
    const Step& own = step();
    return {&own,
            first_row_ + own.row + index,
            own.node,
            (position_ * step_rows_ + index) * row_size_,
            (own.above * step_rows_ + index) * row_size_,
            0,
            0,
            0};
  }

  FCL_INLINE void advance() {
    if (++visited_ < step_rows_) return;
    visited_ = 0;
    position_ += kSign;
  }

  FCL_INLINE void skip(Index rows) {
    for (; rows > 0 && !is_done(); --rows) advance();
  }

 private:
  const Index first_row_, step_rows_, row_size_;
  const Step* const steps_;
  Index position_;
  const Index end_;
  Index visited_ = 0;
};

// Sets all the labels of some samples to -1.
FCL_INLINE void unlabel(Index* labels, Range samples, Index per_sample) {
  __builtin_memset(labels + samples.begin * per_sample, -1,
                   samples.size() * per_sample * sizeof(Index));
}

// The scores of a table, or their exponentials, in rows that are padded to whole vectors.
template <class T>
struct PaddedTable {
  T* data;
  Index size, stride;
};

}  // namespace fcl::FCL_TARGET::crf
