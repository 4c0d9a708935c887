// Draws labellings from the roots down, each node given its parent's label.
#pragma once

#include "crf/layouts/labels_in_lanes.h"
#include "crf/passes/extended_edge.h"

namespace fcl::FCL_TARGET::crf {

template <class T>
class alignas(64) SamplingPass {
  using V = Vector<T>;
  static constexpr int kLanes = kLanesOf<T>;

 public:
  static constexpr Direction kDirection = Direction::kDown;

  // `noise` and `labels` are (batch, draws, nodes). The labels must start at -1.
  SamplingPass(const Call<T>& call, const T* noise, Index draws, Index* labels)
      : call_(call),
        layout_(call, false),
        row_size_(call.plan.row_size),
        draws_(draws),
        noise_(noise),
        labels_(labels),
        table_row_(allocate_extended<T>(call.workspace, row_size_)),
        zeros_(allocate_zeros<T>(call.workspace, row_size_)),
        cumulative_(allocate<T>(call.workspace, (call.structure.label_count + 1) * row_size_)),
        found_at_(allocate_zeros<Index>(call.workspace, call.structure.label_count + 1)) {}

  // A node's distribution is worked out once for each label of its parent that the draws reach.
  FCL_OUTLINE void run(const Block& block, const Messages<const T>& messages) {
    const Index nodes = call_.structure.nodes;
    for (Cursor<kDirection> cursor(block, row_size_); !cursor.is_done(); cursor.advance()) {
      if ((visits_++ * draws_) % kDrawsPerPoll < draws_ && call_.interrupts.pending()) return;
      const Edge edge = cursor.edge();
      if (!layout_.present(edge.row, edge.node)) continue;
      for (Index first = edge.row * draws_ * nodes, draw = 0; draw < draws_;
           ++draw, first += nodes) {
        const Index above = edge.step->parent < 0 ? -1 : labels_[first + edge.step->parent];
        T* cumulative = cumulative_ + (above + 1) * row_size_;
        if (std::exchange(found_at_[above + 1], visits_) != visits_) {
          accumulate(above < 0 ? messages.weights + edge.place : weigh(edge, messages, above),
                     cumulative);
        }
        labels_[first + edge.node] = pick(cumulative, noise_[first + edge.node]);
      }
    }
  }

 private:
  static constexpr Index kDrawsPerPoll = 1 << 14;  // About a millisecond's worth.

  // The weight of each label given the parent's. A plain row is one whose exponents are all 0.
  FCL_INLINE const T* weigh(const Edge& edge, const Messages<const T>& messages,
                            Index above) const {
    const Structure& structure = call_.structure;
    const Index size = structure.label_count;
    const T* tables = call_.scores.transitions;
    layout_.spread(tables + (table_index(structure, edge.row, edge.node) * size + above) * size,
                   tables + structure.table_count * size * size, table_row_.exponents);
    exponentiate_row(table_row_, row_size_);
    const ExtendedRow<const T> belief{
        messages.weights + edge.place,
        messages.is_extended(edge.place) ? messages.sums + edge.place : zeros_};
    const auto exponent = [&](Index at) FCL_LAMBDA {
      return load(table_row_.exponents + at) + load(belief.exponents + at);
    };
    const V top = across_lanes(largest_in_row<T>(row_size_, exponent), kLargest);
    for (Index at = 0; at < row_size_; at += kLanes) {
      const V mantissa = load(table_row_.mantissas + at) * magnitude(load(belief.mantissas + at));
      store(table_row_.mantissas + at, mantissa * power_of_two(exponent(at) - top));
    }
    return table_row_.mantissas;
  }

  // In order, so that a weight of 0 leaves the sum exactly as it was.
  FCL_INLINE void accumulate(const T* weights, T* cumulative) const {
    T sum = 0;
    for (Index label = 0; label < call_.structure.label_count; ++label)
      cumulative[label] = sum += weights[label];
  }

  // The first label whose sum exceeds the threshold, or else the first that reaches the total.
  FCL_INLINE Index pick(const T* cumulative, T noise) const {
    const Index last = call_.structure.label_count - 1;
    const T total = cumulative[last], threshold = max(noise, T(0)) * total;
    std::int32_t passed = 0;
    for (Index label = 0; label < last; ++label) {
      passed += (cumulative[label] <= threshold) & (cumulative[label] < total);
    }
    return passed;
  }

  const Call<T>& call_;
  const LabelsInLanes<T> layout_;
  const Index row_size_, draws_;
  const T* const noise_;
  Index* const labels_;
  const ExtendedRow<T> table_row_;
  const T* const zeros_;   // A row.
  T* const cumulative_;    // A row for a root, and one for each label of the parent.
  Index* const found_at_;  // The visit at which each of those rows was filled.
  Index visits_ = 0;
};

}  // namespace fcl::FCL_TARGET::crf
