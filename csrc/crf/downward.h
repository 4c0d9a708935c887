// The pass from the roots to the leaves: the marginals of nodes and of pairs, which are also the
// gradients of the log-partition.
//
// With ratios[p] = the parent's marginal[p] / sums[p], the pair (p, k) has the marginal
// ratios[p] * table weight[p][k] * weights[k].
#pragma once

#include "crf/descent.h"

namespace fcl::FCL_TARGET::crf {

template <class Layout>
class Downward : public Descent<Layout> {
  FCL_USING_PASS(Descent<Layout>);
  friend Pass<Layout, Direction::kDown>;
  using Base::pairs;

 public:
  Downward(const Call<T>& call, TableGradient<T> gradient)
      : Base(call, gradient, 1), factors_(allocate<T>(call.workspace, capacity * kLanes)) {}

  // Fills an array, and any plane, with the marginals, each sample's times its entry of `scales`.
  FCL_OUTLINE void run(const Block& block, const Messages<const T>& messages, const T* scales,
                       T* marginals_plane, T* marginals) {
    messages_ = messages;
    scales_ = scales;
    this->descend(block, *this, marginals_plane, marginals, !messages.clamp);
  }

 private:
  FCL_OUTLINE void visit_unlinked(const Edge& edge) const {
    if (!edge.present) return this->set_absent(edge);
    const T* weights = messages_.weights + edge.place;
    if (!edge.linked) set_marginals(edge, weights, factor_for(edge, weights, row_size), row_size);
  }

  // Normalising each node afresh stops rounding from building up along a deep tree.
  template <class Size>
  FCL_INLINE V factor_for(const Edge& edge, const T* shares, Size size) const {
    const V sum = this->sum_of(shares, size);
    return Layout::per_sample(scales_ + edge.row * kSamples) / (sum == 0 ? T(1) : sum);
  }

  template <class Size>
  FCL_INLINE void set_marginals(const Edge& edge, const T* shares, V factor, Size size) const {
    this->set(edge, size, [&](Index at) FCL_LAMBDA { return load(shares + at) * factor; });
  }

  template <class Size>
  FCL_OUTLINE void send(Index count, Size size) {
    const auto [ratios, weights] = pairs.next_rows(layout, table, count);
    for (Index index = 0; index < count; ++index) {
      const Edge& edge = edges[index];
      const T* above = this->row_above(edge);
      for (Index at = 0; at < size; at += kLanes) {
        const V sum = load(messages_.sums + edge.place + at);
        const V ratio = sum >= kLeastSum<T> ? load(above + at) / sum : V{};
        store(ratios + index * stride + at, Layout::select(edge.linked, ratio, V{}));
      }
      copy_row(weights + index * stride, this->weights_of(edge, messages_, size), size);
    }
    this->multiply_by_tables(count, ratios);
    for (Index index = 0; index < count; ++index) {
      const Edge& edge = edges[index];
      T* shares = products + index * stride;
      for (Index at = 0; at < size; at += kLanes) {
        const V own = load(weights + index * stride + at);
        store(shares + at, Layout::select(edge.linked, own * load(shares + at), own));
      }
      if (this->is_lost(messages_.sums + edge.place, kLeastSum<T>, size)) {
        redo_in_log_space(edge, shares);
      }
      store(factors_ + index * kLanes, factor_for(edge, shares, size));
    }
    for (Index index = 0; index < count; ++index) {
      set_marginals(edges[index], products + index * stride, load(factors_ + index * kLanes), size);
    }
  }

  // Adds the pairs of the parent's labels whose sums underflowed, and whose ratios are zero.
  FCL_OUTLINE void redo_in_log_space(const Edge& edge, T* shares) const {
    const T *sums = messages_.sums + edge.place, *above = this->row_above(edge);
    this->exact(edge, messages_.weights, messages_.clamp)
        .for_each_pair([&](Index at) { return sums[at] < kLeastSum<T> && above[at] != 0; },
                       [&](Index parent_at, Index at, Index entry, double conditional) {
                         shares[at] += T(above[parent_at] * conditional);
                         pairs.add_one(this->table_of(edge) + entry,
                                       above[parent_at] * conditional);
                       });
  }

  T* const factors_;  // A vector per edge.
  Messages<const T> messages_{};
  const T* scales_ = nullptr;
};

}  // namespace fcl::FCL_TARGET::crf
