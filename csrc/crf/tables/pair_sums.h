// Sums the marginals of pairs of labels over many edges, for the gradient of one table.
#pragma once

#include "crf/tables/table.h"

namespace fcl::FCL_TARGET::crf {

// Most edges give two rows, and the pair (p, k) gets ratios[p] * factors[p][k] * weights[k]. The
// rows are held back until there are enough for a deep matrix product. Edges in extended range add
// to a vector for each of the table's terms instead.
template <class Layout>
class PairSums {
  using T = typename Layout::Scalar;
  using SumTable = Table<Layout, SumProduct>;
  static constexpr int kLanes = kLanesOf<T>;

 public:
  struct Rows {
    T *ratios, *weights;
  };

  // `factors` belongs to `table`. `scratch` has room for a padded table.
  PairSums(const Call<T>& call, TableGradient<T> gradient, SumTable& table, PaddedTable<T> factors,
           Index most_at_once, T* scratch)
      : gradient_(gradient),
        table_(table),
        factors_(factors),
        stride_(spaced<T>(call.plan.row_size)),
        capacity_(gradient.in_place ? max(most_at_once, depth_for(call.plan)) : most_at_once),
        rows_{allocate<T>(call.workspace, capacity_ * stride_),
              allocate<T>(call.workspace, capacity_ * stride_)},
        products_(scratch),
        by_term_(allocate<T>(
            call.workspace, AllowedPairs<Layout, SumProduct>::most_terms(factors.size) * kLanes)) {}

  // Names the table of the gradient that the next edges add to. It must be called before `table`
  // is prepared anew.
  FCL_INLINE void aim_at(const Layout& layout, Index destination) {
    if (destination == destination_) return;
    flush(layout);
    destination_ = destination;
  }

  // Makes room for `count` rows to be filled, and then held.
  FCL_INLINE Rows next_rows(const Layout& layout, Index count) {
    if (held_ + count > capacity_) add_rows(layout);
    return {rows_.ratios + held_ * stride_, rows_.weights + held_ * stride_};
  }

  FCL_INLINE void hold(Index count) { held_ += gradient_.in_place ? count : 0; }

  // A vector for each term of `table.by_child()`, which one more edge may add to.
  FCL_INLINE T* next_terms() {
    if (extended_edges_ == kMostFloatTerms) add_terms();
    if (extended_edges_++ == 0) clear(by_term_, table_.by_child().count() * kLanes);
    return by_term_;
  }

  // Adds the pairs of one label of the parent straight to the gradient.
  FCL_INLINE void add_row(Index parent, const T* pairs) const {
    const Index size = factors_.size, first = (destination_ * size + parent) * size;
    for (Index label = 0; label < size; ++label) add_to(gradient_, first + label, pairs[label]);
  }

  FCL_INLINE void flush(const Layout& layout) {
    if (held_) add_rows(layout);
    if (extended_edges_) add_terms();
  }

 private:
  // A sum of this many floats is still good to about 1e-6. Longer ones go on in the gradient.
  static constexpr Index kMostFloatTerms = 256;

  // Enough rows to outweigh adding their product to the gradient, which takes as long as about
  // eight. Rows of many samples are longer, and tables that are all kept must share the cache.
  static Index depth_for(const Plan& plan) {
    return Layout::kSamples > 1 || plan.keeps_tables ? 32 : 128;
  }

  FCL_OUTLINE void add_rows(const Layout& layout) {
    if (Layout::kSamples == 1 && held_ == 1) {  // As with a table per sample.
      add_weighted([rows = rows_](Index parent, Index label) {
        return rows.ratios[parent] * rows.weights[label];
      });
    } else {
      layout.pair(factors_, rows_.ratios, rows_.weights, products_, held_, stride_);
      add_weighted([products = products_, stride = factors_.stride](Index parent, Index label) {
        return products[parent * stride + label];
      });
    }
    held_ = 0;
  }

  template <class Pair>
  FCL_INLINE void add_weighted(const Pair& pair) const {
    const Index size = factors_.size, first = destination_ * size * size;
    const auto add_to = [&](auto* __restrict totals) FCL_LAMBDA {
      for (Index parent = 0; parent < size; ++parent, totals += size) {
        const T* factors = factors_.data + parent * factors_.stride;
        for (Index label = 0; label < size; ++label)
          totals[label] += pair(parent, label) * factors[label];
      }
    };
    gradient_.totals ? add_to(gradient_.totals + first) : add_to(gradient_.in_place + first);
  }

  FCL_OUTLINE void add_terms() {
    extended_edges_ = 0;
    if (!gradient_.in_place) return;
    const Index first = destination_ * factors_.size * factors_.size;
    table_.by_child().scatter(
        by_term_, [&](Index entry, T value) { add_to(gradient_, first + entry, value); });
  }

  const TableGradient<T> gradient_;
  SumTable& table_;
  const PaddedTable<T> factors_;
  const Index stride_, capacity_;
  const Rows rows_;
  T *const products_, *const by_term_;
  Index destination_ = -1, held_ = 0, extended_edges_ = 0;
};

}  // namespace fcl::FCL_TARGET::crf
