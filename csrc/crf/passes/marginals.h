// The pass from the roots to the leaves: the marginals of nodes and of pairs, which are also the
// gradients of the log-partition.
//
// With ratios[p] = the parent's marginal[p] / sums[p], the pair (p, k) has the marginal
// ratios[p] * table weight[p][k] * weights[k].
#pragma once

#include "crf/passes/descent.h"

namespace fcl::FCL_TARGET::crf {

template <class Layout>
class MarginalsPass : public Descent<Layout> {
  FCL_USING_PASS(Descent<Layout>);
  friend Pass<Layout, Direction::kDown>;
  using Base::extended, Base::plain_edges;
  using typename Base::Sums, typename Base::SumTable;

 public:
  MarginalsPass(const Call<T>& call, TableGradient<T> gradient)
      : Base(call, gradient, 1, false), factors_(allocate<T>(call.workspace, capacity * kLanes)) {}

  // Fills the plane and the array with the marginals, each sample's times its entry of `scales`.
  FCL_OUTLINE void run(const Block& block, const Messages<const T>& messages, const T* scales,
                       T* marginals_plane, T* marginals) {
    messages_ = messages;
    scales_ = scales;
    this->descend(block, *this, marginals_plane, marginals);
  }

 private:
  FCL_OUTLINE void visit_unlinked(const Edge& edge) const {
    if (!edge.present) return this->set_absent(edge);
    if (!edge.linked) set_normalised(edge, messages_.weights + edge.place);
  }

  // Normalising each node afresh stops rounding from building up along a deep tree.
  FCL_INLINE V factor_for(const Edge& edge, V sum) const {
    return Layout::per_sample(scales_ + edge.row * kSamples) / (sum == 0 ? T(1) : sum);
  }

  template <class Size>
  FCL_INLINE void set_marginals(const Edge& edge, const T* shares, V factor, Size size) const {
    this->set(edge, size, [=](Index at) FCL_LAMBDA { return load(shares + at) * factor; });
  }

  FCL_INLINE void set_normalised(const Edge& edge, const T* shares) const {
    set_marginals(edge, shares, factor_for(edge, this->sum_of(shares, row_size)), row_size);
  }

  template <class Size>
  FCL_OUTLINE void send(Index count, Size size) {
    Index plain = 0;
    this->for_each_run(count, [&](SumTable& table, Sums* pairs, Range run) FCL_LAMBDA {
      const auto [ratios, weights] = pairs->next_rows(layout, run.size());
      const Index first = plain;
      for (Index index = run.begin; index < run.end; ++index) {
        const Edge& edge = edges[index];
        if (messages_.is_extended(edge.place)) {
          send_extended(edge, table, *pairs);
          continue;
        }
        find_ratios(edge, ratios + (plain - first) * stride, size);
        copy_row(weights + (plain - first) * stride, messages_.weights + edge.place, size);
        plain_edges[plain++] = &edge;
      }
      if (plain == first) return;
      this->multiply(table.weights, ratios, products + first * stride, plain - first, stride);
      pairs->hold(plain - first);
    });
    for (Index index = 0; index < plain; ++index) {
      const Edge& edge = *plain_edges[index];
      const T* weights = messages_.weights + edge.place;
      T* shares = products + index * stride;
      const Samples linked = edge.linked;  // The others are roots, and have their weights alone.
      V sum{};
      for (Index at = 0; at < size; at += kLanes) {
        const V own = load(weights + at),
                share = Layout::select(linked, own * load(shares + at), own);
        store(shares + at, share);
        sum += share;
      }
      store(factors_ + index * kLanes, factor_for(edge, Layout::across_labels(sum, kSum)));
    }
    for (Index index = 0; index < plain; ++index) {
      set_marginals(*plain_edges[index], products + index * stride, load(factors_ + index * kLanes),
                    size);
    }
  }

  // Where a sum is 0 so is the marginal, and any positive divisor will do.
  template <class Size>
  FCL_INLINE void find_ratios(const Edge& edge, T* ratios, Size size) const {
    const T *above = this->row_above(edge), *sums = messages_.sums + edge.place;
    const Samples linked = edge.linked;
    for (Index at = 0; at < size; at += kLanes) {
      const V ratio = load(above + at) / max(load(sums + at), broadcast(kLeastNormal<T>));
      store(ratios + at, Layout::select(linked, ratio, V{}));
    }
  }

  FCL_OUTLINE void send_extended(const Edge& edge, SumTable& table, Sums& pairs) {
    const T* above = this->row_above(edge);
    extended.read_belief(messages_, edge);
    extended.weigh_parent(table.by_parent(), edge,
                          [&](Index at) FCL_LAMBDA { return load(above + at); });
    const auto& by_child = table.by_child();
    T* by_term = pairs.next_terms();
    for (Index at = 0; at < row_size; at += kLanes) {
      const V share =
          extended.for_each_parent(by_child, at, [=](Index term, Index, V pair) FCL_LAMBDA {
            store(by_term + term * kLanes, load(by_term + term * kLanes) + pair);
            return pair;
          });
      store(spare + at, Layout::select(edge.linked, share, extended.weight(at)));
    }
    set_normalised(edge, spare);
  }

  T* const factors_;  // A vector per edge.
  Messages<const T> messages_{};
  const T* scales_ = nullptr;
};

}  // namespace fcl::FCL_TARGET::crf
