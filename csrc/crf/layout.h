// What the two layouts of a row have in common. The passes are written once, for either.
#pragma once

#include "crf/products.h"
#include "crf/table.h"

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
  Index row;
  Index place, above;       // Its offset in a plane, and its parent's.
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

  // Without its samples.
  FCL_INLINE Edge edge() const {
    const Index index = kSign > 0 ? visited_ : step_rows_ - 1 - visited_;
    const Step& own = step();
    return {&own,
            first_row_ + own.row + index,
            (position_ * step_rows_ + index) * row_size_,
            (own.above * step_rows_ + index) * row_size_,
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

// The labels that a node may take: those below its count, or when clamped only the given one.
FCL_INLINE Range label_range(const Structure& structure, bool clamp, Index sample, Index node) {
  const Index label = clamp ? structure.labels[sample * structure.nodes + node] : kUnknownLabel;
  if (label != kUnknownLabel) return {label, label + 1};
  return {0, structure.num_labels ? structure.num_labels[node] : structure.label_count};
}

// Makes -inf of the scores whose labels lie outside [begin, end).
template <class V>
FCL_INLINE V restrict_to(V scores, V labels, V begin, V end) {
  return ((labels >= begin) & (labels < end)) ? scores : broadcast(-kInfinity<ScalarOf<V>>);
}

}  // namespace fcl::FCL_TARGET::crf
