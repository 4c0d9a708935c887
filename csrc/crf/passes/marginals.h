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
      : Base(call, gradient, 1, false),
        factors_(allocate<T>(call.workspace, capacity * kLanes)),
        redone_(this->allocate_rows(call, 2 * capacity)) {}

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
        const Index row = (plain - first) * stride;
        if (!messages_.is_extended(edge.place)) {
          find_ratios(edge, ratios + row, size);
          copy_row(weights + row, messages_.weights + edge.place, size);
        } else if (table.is_sparse) {
          send_sparse(edge, table, *pairs);
          continue;
        } else {
          begin_redone(edge, table, *pairs, {ratios + row, weights + row},
                       redone_ + 2 * plain * stride);
        }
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
      if (messages_.is_extended(edge.place)) {
        store(factors_ + index * kLanes, finish_redone(edge, redone_ + 2 * index * stride, shares));
        continue;
      }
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

  // Fills `shares` with the pairs of the parent's labels that `marginal(offset)` does not make 0.
  template <class Marginal>
  FCL_INLINE void sum_extended(const Edge& edge, SumTable& table, Sums& pairs, T* shares,
                               const Marginal& marginal) {
    if (!extended.weigh_parent(table, edge, marginal)) return copy_row(shares, zeros, row_size);
    const auto& by_child = table.by_child();
    T* by_term = pairs.next_terms();
    for (Index at = 0; at < row_size; at += kLanes) {
      store(shares + at,
            extended.for_each_parent(by_child, at, [=](Index term, Index, V pair) FCL_LAMBDA {
              store(by_term + term * kLanes, load(by_term + term * kLanes) + pair);
              return pair;
            }));
    }
  }

  // The same for a dense table and one sample, with a row of the table for each of those labels.
  template <class Marginal>
  FCL_INLINE void sum_by_parent(SumTable& table, Sums& pairs, T* shares, const Marginal& marginal) {
    copy_row(shares, zeros, row_size);
    for (Index first = 0; first < row_size; first += kLanes) {
      const V marginals = marginal(first);
      if (!any(marginals != 0)) continue;
      for (Index parent = first; parent < min(first + kLanes, structure.label_count); ++parent) {
        if (marginals[parent - first] == 0) continue;
        table.extended().divide_marginal(parent, marginals[parent - first], extended.belief, spare);
        pairs.add_row(parent, spare);
        for (Index at = 0; at < row_size; at += kLanes)
          store(shares + at, load(shares + at) + load(spare + at));
      }
    }
  }

  FCL_OUTLINE void send_sparse(const Edge& edge, SumTable& table, Sums& pairs) {
    const T* above = this->row_above(edge);
    extended.read_belief(messages_, edge);
    sum_extended(edge, table, pairs, spare, [&](Index at) FCL_LAMBDA { return load(above + at); });
    for (Index at = 0; !Layout::is_whole(edge.linked) && at < row_size; at += kLanes) {
      store(spare + at, Layout::select(edge.linked, load(spare + at), extended.weight(at)));
    }
    set_normalised(edge, spare);
  }

  // The parent's labels with a safe sum go through the product, as on a plain edge. The others are
  // seldom possible at all.
  FCL_OUTLINE void begin_redone(const Edge& edge, SumTable& table, Sums& pairs,
                                typename Sums::Rows rows, T* kept) {
    const T *above = this->row_above(edge), *sums = messages_.safe_sums + edge.place;
    extended.read_belief(messages_, edge);
    for (Index at = 0; at < row_size; at += kLanes) {
      const V sum = load(sums + at);
      store(rows.ratios + at,
            Layout::select(edge.linked, sum > 0 ? load(above + at) / sum : V{}, V{}));
      store(kept + at, extended.weight(at));
    }
    copy_row(rows.weights, kept, row_size);
    const auto unsafe = [&](Index at)
                            FCL_LAMBDA { return load(sums + at) > 0 ? V{} : load(above + at); };
    if constexpr (kSamples == 1) {
      sum_by_parent(table, pairs, kept + stride, unsafe);
    } else {
      sum_extended(edge, table, pairs, kept + stride, unsafe);
    }
  }

  // Returns the factor that normalises the shares.
  FCL_OUTLINE V finish_redone(const Edge& edge, const T* kept, T* shares) const {
    for (Index at = 0; at < row_size; at += kLanes) {
      const V own = load(kept + at);
      store(shares + at,
            Layout::select(edge.linked, own * load(shares + at) + load(kept + stride + at), own));
    }
    return factor_for(edge, this->sum_of(shares, row_size));
  }

  T* const factors_;  // A vector per edge.
  T* const redone_;  // For each edge that was redone, its weights and its shares in extended range.
  Messages<const T> messages_{};
  const T* scales_ = nullptr;
};

}  // namespace fcl::FCL_TARGET::crf
