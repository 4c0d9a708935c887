// The pass from the roots to the leaves: the marginals of nodes and of pairs, which are also the
// gradients of the log-partition.
//
// With ratios[p] = the parent's marginal[p] / sums[p], the pair (p, k) has the marginal
// ratios[p] * table weight[p][k] * weights[k].
#pragma once

#include "tree_crf/gradients.h"
#include "tree_crf/pass.h"

namespace fcl::FCL_TARGET::crf {

template <class Layout>
class Downward : Pass<Layout> {
  using Base = Pass<Layout>;
  using Base::capacity, Base::count, Base::edges, Base::kLanes, Base::kSamples, Base::layout,
      Base::place, Base::products, Base::row_size, Base::scores, Base::stride, Base::structure,
      Base::table, Base::weights;
  using typename Base::Edge;
  using T = typename Layout::Scalar;
  using V = Vector<T>;

 public:
  // Each sample's marginals are multiplied by its entry of `scales`.
  Downward(const Call<T>& call, bool clamp, Messages<const T> messages, const T* scales,
           T* marginals, TableGradient<T> gradient)
      : Base(call, clamp, marginals, false),
        messages_(messages),
        scales_(scales),
        pairs_(call, table, gradient),
        ratios_(allocate<T>(call.workspace, capacity * stride)),
        lost_(allocate<bool>(call.workspace, capacity)) {}

  __attribute__((noinline)) void run(const Block& block) {
    layout.begin_block(block);
    for (const Step* step = block.end; step != block.begin;) {
      pairs_.begin_step(*--step);
      const Step* later = step - min<Index>(this->lookahead, step - block.begin);
      const auto [first, end] = rows_of(structure, block, *step);
      const Index to_later = rows_of(structure, block, *later).first - first;
      for (Index row = first; row < end; ++row) {
        prefetch_step(*later, row + to_later);
        visit(this->edge_of(step, row));
      }
      if (step->starts_wave) flush();
    }
    add_pairs();
    layout.end_block(block);
  }

 private:
  FCL_INLINE void prefetch_step(const Step& step, Index row) const {
    layout.prefetch_node(row, step.node);
    prefetch(messages_.sums + place(row, step.node), row_size());
    prefetch(this->unless_empty(step.leaf, messages_.incoming + place(row, step.node)), row_size());
  }

  FCL_INLINE void visit(const Edge& edge) {
    if (__builtin_expect(!edge.linked, false)) return visit_unlinked(edge);
    if (this->table_of(edge) != table.scores || count == capacity) make_room(edge);
    this->template find_beliefs<SumProduct>(edge, messages_.incoming, weights + count * stride);
    const T* sums = messages_.sums + place(edge.row, edge.step->node);
    T* ratios = ratios_ + count * stride;
    MaskOf<V> lost{};
    for (Index vector = 0; vector < layout.width(); ++vector) {
      const V above = layout.marginal(edge.row, edge.step->parent, vector);
      const V parent = Layout::select(edge.linked, above, V{});
      const V sum = load(sums + vector * kLanes);
      const auto usable = sum >= kLeastSum<T>;
      store(ratios + vector * kLanes, usable ? parent / sum : V{});
      lost |= ~usable & (parent != 0);
    }
    lost_[count] = any(lost);
    edges[count++] = edge;
  }

  __attribute__((noinline)) void visit_unlinked(const Edge edge) {
    if (!edge.present) {
      for (Index vector = 0; vector < layout.width(); ++vector) {
        layout.set_marginal(edge.row, edge.step->node, vector, V{});
      }
      return;
    }
    T* row = weights + capacity * stride;
    this->template find_beliefs<SumProduct>(edge, messages_.incoming, row);
    exponentiate(row, 1, row_size(), stride);
    set_marginals(edge, row);
  }

  __attribute__((noinline)) void make_room(const Edge edge) {
    add_pairs();
    this->template use_table<SumProduct>(edge);
  }

  // Normalising each node afresh stops rounding from building up along a deep tree.
  FCL_INLINE void set_marginals(const Edge& edge, const T* shares) {
    const V sum = this->sum_of(shares);
    const V factor = Layout::per_sample(scales_ + edge.row * kSamples) / (sum == 0 ? T(1) : sum);
    for (Index vector = 0; vector < layout.width(); ++vector) {
      const V marginal = Layout::select(edge.present, load(shares + vector * kLanes) * factor, V{});
      layout.set_marginal(edge.row, edge.step->node, vector, marginal);
    }
  }

  // Finishes the waiting edges' marginals. The edges stay until there are enough for add_pairs.
  __attribute__((noinline)) void flush() {
    const Index first = finished_, end = count;
    if (first == end) return;
    exponentiate(weights + first * stride, end - first, row_size(), stride);
    layout.send_down(table, ratios_ + first * stride, products, end - first, stride);
    for (Index index = first; index < end; ++index) {
      const Edge edge = edges[index];
      T* shares = products + (index - first) * stride;
      for (Index at = 0; at < row_size(); at += kLanes) {
        const V own = load(weights + index * stride + at);
        store(shares + at, Layout::select(edge.linked, own * load(shares + at), own));
      }
      if (__builtin_expect(lost_[index], false)) redo_in_log_space(edges[index], shares);
      set_marginals(edge, shares);
    }
    finished_ = end;
  }

  void add_pairs() {
    flush();
    pairs_.add(layout, ratios_, weights, count, stride);
    count = finished_ = 0;
  }

  // Adds the pairs of the parent's labels whose sums underflowed, and whose ratios are zero.
  __attribute__((noinline)) void redo_in_log_space(const Edge& edge, T* shares) {
    const T* sums = messages_.sums + place(edge.row, edge.step->node);
    const auto above = [&](Index at) -> T {
      return layout.marginal(edge.row, edge.step->parent, at / kLanes)[at % kLanes];
    };
    this->for_each_exact_pair(
        edge, messages_.incoming,
        [&](Index at) { return sums[at] < kLeastSum<T> && above(at) != 0; },
        [&](Index parent_at, Index at, Index entry, double conditional) {
          shares[at] += T(above(parent_at) * conditional);
          pairs_.add_one(entry, above(parent_at) * conditional);
        });
  }

  const Messages<const T> messages_;
  const T* const scales_;
  PairSums<T> pairs_;
  T* const ratios_;   // A row per edge.
  bool* const lost_;  // One per edge.
  Index finished_ = 0;
};

}  // namespace fcl::FCL_TARGET::crf
