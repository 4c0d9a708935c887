// The max-product pass from the leaves to the roots (for a chain, Viterbi's), in log space.
//
// A node's row of the plane first adds up its children's messages. Its visit leaves its beliefs
// there: the best score of its subtree for each label, up to a constant. An absent node gets -inf.
#pragma once

#include "crf/passes/pass.h"

namespace fcl::FCL_TARGET::crf {

template <class Layout>
class MaxProductPass : public Pass<Layout, Direction::kUp, MaxProduct> {
  FCL_USING_PASS(Pass<Layout, Direction::kUp, MaxProduct>);
  using MaxTable = Table<Layout, MaxProduct>;

 public:
  explicit MaxProductPass(const Call<T>& call)
      : Base(call),
        totals(call),
        beliefs_(allocate_with_margins<T>(call.workspace, capacity * stride)),
        tops_(allocate<T>(call.workspace, capacity * kLanes)),
        end_(allocate_zeros<T>(call.workspace, row_size)) {
    if (scores.end) layout.spread(scores.end, scores.end + structure.label_count, end_);
  }

  FCL_OUTLINE void run(const Block& block, T* plane) {
    plane_ = plane;
    layout.begin_block(block);
    layout.read_from(block, scores.emissions);
    this->walk(block, *this);
    add_to_count(this->route.sparse_edges, sparse_edges_);
  }

  Totals<Layout> totals;  // These tell only whether the best score is finite.

 private:
  // Fills `result`, and the node's row of the plane if `keeps`. Returns the largest belief in each
  // lane, or +inf if any is NaN.
  template <class Size>
  FCL_INLINE V find_beliefs(const Edge& edge, T* result, bool keeps, Size size) const {
    T* own = plane_ + edge.place;
    const T *emissions = layout.read(edge, result),
            *incoming = this->choose(this->is_plain_leaf(edge), end_, own);
    return largest_in_row<T>(size, [&, present = edge.present](Index at) FCL_LAMBDA {
      const V beliefs = layout.pad(load(emissions + at), at) + load(incoming + at);
      store(result + at, beliefs);
      if (keeps) store(own + at, Layout::select(present, beliefs, broadcast(-kInfinity<T>)));
      return nan_to_infinity(beliefs);
    });
  }

  // The end scores take the place of an absent child's message, as in the sum-product pass.
  FCL_OUTLINE void visit_unlinked(const Edge& edge) const {
    T* own = plane_ + edge.place;
    if (edge.step->parent >= 0 && edge.step->first_child && !edge.linked) {
      copy_row(plane_ + edge.above, end_, row_size);
    }
    if (!edge.present) return void(fill_row(own, row_size, -kInfinity<T>));
    const Samples roots = edge.present & ~edge.linked;
    if (edge.step->wave == 0) copy_row(own, end_, row_size);
    if (scores.start) {
      const T* start = start_of(structure, scores.start, edge.node);
      layout.spread(start, start + structure.label_count, spare);
      totals.add(edge.row, roots, add_into(own, roots, own, own, spare, row_size));
    }
    const V top = find_beliefs(edge, spare, !edge.linked, row_size);
    totals.add(edge.row, roots, Layout::across_labels(top, kLargest));
  }

  // result = before + message - top in the lanes of `samples`, and `otherwise` in the others.
  // Taking out the top, which it returns, keeps the labels that matter near zero, and so precise.
  template <class Size>
  static FCL_INLINE V add_into(T* result, Samples samples, const T* before, const T* otherwise,
                               const T* message, Size size, V top = broadcast(-kInfinity<T>)) {
    const auto checked = [=](Index at) FCL_LAMBDA {
      return nan_to_infinity(load(before + at) + load(message + at));
    };
    top = Layout::across_labels(max(top, largest_in_row<T>(size, checked)), kLargest);
    for (Index at = 0; at < size; at += kLanes) {
      const V sum = load(before + at) + load(message + at) - finite(top);
      store(result + at, Layout::select(samples, sum, load(otherwise + at)));
    }
    return top;
  }

  template <class Size>
  FCL_OUTLINE void send(Index count, Size size) {
    for (Index index = 0; index < count; ++index) {
      store(tops_ + index * kLanes,
            find_beliefs(edges[index], beliefs_ + index * stride, true, size));
    }
    multiply_by_tables(count);
    V highest{};
    for (Index index = 0; index < count; ++index) {
      const Edge& edge = edges[index];
      T* above = plane_ + edge.above;
      const bool is_first = edge.step->first_child;
      const V own_top = load(tops_ + index * kLanes);
      const V top =
          add_into(above, edge.linked, Base::template choose<const T>(is_first, zeros, above),
                   is_first ? end_ : above, products + index * stride, size,
                   own_top == kInfinity<T> ? own_top : -kInfinity<T>);
      totals.add(edge.row, edge.linked, top);
      highest = max(Layout::select(edge.linked, top, V{}), highest);
    }
    report_if_huge(highest, this->route);
  }

  FCL_OUTLINE void multiply_by_tables(Index count) {
    this->for_each_table(count, [&](MaxTable& table, Range run) FCL_LAMBDA {
      for (Index index = run.begin; table.offset != 0 && index < run.end; ++index) {
        totals.add(edges[index].row, edges[index].linked, broadcast(table.offset));
      }
      if (table.is_sparse) return maximise_over_pairs(table.by_parent(), run);
      const Index at = run.begin * stride;
      layout.template send_up<MaxProduct>(table.weights, beliefs_ + at, products + at, run.size(),
                                          stride);
    });
  }

  // A term that reaches into a neighbouring row has a score of -inf there. Should that give NaN,
  // the maximum passes it over.
  FCL_OUTLINE void maximise_over_pairs(const AllowedPairs<Layout, MaxProduct>& pairs, Range run) {
    constexpr int kGroup = 4;  // Edges that share the loads of a term.
    for (Index first = run.begin; first < run.end; first += kGroup) {
      Index rows[kGroup];
      unroll<kGroup>([&](auto i) FCL_LAMBDA { rows[i] = min(first + i, run.end - 1) * stride; });
      for (Index at = 0; at < row_size; at += kLanes) {
        V best[kGroup];
        unroll<kGroup>([&](auto i) FCL_LAMBDA { best[i] = broadcast(-kInfinity<T>); });
        const Range terms = pairs.terms_of(at);
        for (Index term = terms.begin; term < terms.end; ++term) {
          const T* beliefs = beliefs_ + pairs.offset(term);
          const V score = pairs.exponent(term);
          unroll<kGroup>(
              [&](auto i) FCL_LAMBDA { best[i] = max(score + load(beliefs + rows[i]), best[i]); });
        }
        unroll<kGroup>([&](auto i) FCL_LAMBDA { store(products + rows[i] + at, best[i]); });
      }
    }
    sparse_edges_ += run.size();
  }

  T* const beliefs_;  // A row per edge.
  T* const tops_;     // A vector per edge.
  T* const end_;      // A row.
  T* plane_ = nullptr;
  Index sparse_edges_ = 0;
};

}  // namespace fcl::FCL_TARGET::crf
