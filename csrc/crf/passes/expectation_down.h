// The downward half of the expectation semiring: the gradient of the expected reward.
//
// A score's gradient is the probability of its use, times how much its use raises the expected
// reward. For a pair (p, k), that is P(k | p) * (inherited[p] + marginal[p] * reward[p][k]), where
// inherited[p] = the parent's gradient[p] - marginal[p] * expected[p].
#pragma once

#include "crf/passes/descent.h"
#include "crf/passes/expectation_up.h"

namespace fcl::FCL_TARGET::crf {

template <class Layout>
class ExpectationDownPass : public Descent<Layout> {
  FCL_USING_PASS(Descent<Layout>);
  friend Pass<Layout, Direction::kDown>;
  using Base::extended, Base::plain_edges, Base::plane;
  using typename Base::Sums, typename Base::SumTable;

 public:
  ExpectationDownPass(const Call<T>& call, TableGradient<T> gradient, Rewards<T> rewards)
      : Base(call, gradient, 2, !rewards.of_labels),
        of_entropy_(!rewards.of_labels),
        of_beliefs_(rewards.of_beliefs),
        of_surprisals_(this->allocate_rows(call, capacity)) {}

  // Each sample's terms are multiplied by its entry of `scales`.
  FCL_OUTLINE void run(const Block& block, const ExpectationPlanes<T>& planes, const T* scales,
                       T* of_emissions) {
    planes_ = planes;
    scales_ = scales;
    this->descend(block, *this, planes.rewards, of_emissions);
  }

 private:
  FCL_OUTLINE void visit_unlinked(const Edge& edge) const {
    if (!edge.present) return this->set_absent(edge);
    if (!edge.linked) set_gradient(edge, zeros, row_size);
  }

  FCL_INLINE V scale_of(const Edge& edge) const {
    return Layout::per_sample(scales_ + edge.row * kSamples);
  }

  FCL_INLINE V marginal_above(const Edge& edge, Index at) const {
    return load(planes_.marginals + edge.above + at) * scale_of(edge);
  }

  FCL_INLINE V inherited(const Edge& edge, Index at) const {
    return load(plane + edge.above + at) -
           marginal_above(edge, at) * load(planes_.expected + edge.place + at);
  }

  // `shares` leaves out the terms with the child's own reward. Those sum to its marginal times that
  // reward, which is all that a root has.
  template <class Size>
  FCL_INLINE void set_gradient(const Edge& edge, const T* shares, Size size) const {
    const T *marginals = planes_.marginals + edge.place, *rewards = plane + edge.place;
    // The shares sum to zero but for rounding, which would build up along a deep tree.
    const V excess = this->sum_of(shares, size), scale = scale_of(edge);
    this->set(edge, size, [=](Index at) FCL_LAMBDA {
      return load(shares + at) + load(marginals + at) * (load(rewards + at) * scale - excess);
    });
  }

  template <class Size>
  FCL_INLINE void finish(const Edge& edge, T* shares, Size size) const {
    if (of_beliefs_) {
      const T* given =
          of_beliefs_ + (edge.row * structure.nodes + edge.node) * structure.label_count;
      for (Index label = 0; label < structure.label_count; ++label) shares[label] += given[label];
    }
    set_gradient(edge, shares, size);
  }

  // A plain edge gives the weights' sums two rows: the terms without the child's reward, and those
  // with it. For the entropy, it gives the surprisals' sums one more.
  template <class Size>
  FCL_OUTLINE void send(Index count, Size size) {
    Index plain = 0;
    this->for_each_run(count, [&](SumTable& table, Sums* pairs, Range run) FCL_LAMBDA {
      const auto [ratios, weights] = pairs->next_rows(layout, 2 * run.size());
      const Index first = plain;
      for (Index index = run.begin; index < run.end; ++index) {
        const Edge& edge = edges[index];
        if (planes_.messages.is_extended(edge.place)) {
          send_extended(edge, table, *pairs);
          continue;
        }
        const Index at = 2 * (plain - first) * stride;
        find_rows(edge, ratios + at, weights + at, size);
        plain_edges[plain++] = &edge;
      }
      if (plain == first) return;
      this->multiply(table.weights, ratios, products + 2 * first * stride, plain - first,
                     2 * stride);
      pairs->hold(2 * (plain - first));
      if (of_entropy_) send_surprisals(table, pairs[1], ratios, weights, {first, plain});
    });
    for (Index index = 0; index < plain; ++index) {
      const Edge& edge = *plain_edges[index];
      T* shares = products + 2 * index * stride;
      const T* more = of_entropy_ ? of_surprisals_ + index * stride : zeros;
      for (Index at = 0; at < size; at += kLanes) {
        const V share = load(planes_.messages.weights + edge.place + at) *
                        (load(shares + at) + load(more + at));
        store(shares + at, Layout::select(edge.linked, share, V{}));
      }
      finish(edge, shares, size);
    }
  }

  template <class Size>
  FCL_INLINE void find_rows(const Edge& edge, T* ratios, T* weights, Size size) const {
    for (Index at = 0; at < size; at += kLanes) {
      const V sum = load(planes_.messages.sums + edge.place + at), factor = sum > 0 ? 1 / sum : V{};
      const V own = load(planes_.messages.weights + edge.place + at);
      store(ratios + at, Layout::select(edge.linked, inherited(edge, at) * factor, V{}));
      store(ratios + stride + at,
            Layout::select(edge.linked, marginal_above(edge, at) * factor, V{}));
      store(weights + at, own);
      store(weights + stride + at, own * load(plane + edge.place + at));
    }
  }

  FCL_OUTLINE void send_surprisals(const SumTable& table, Sums& pairs, const T* ratios,
                                   const T* weights, Range run) const {
    const auto rows = pairs.next_rows(layout, run.size());
    for (Index index = 0; index < run.size(); ++index) {
      copy_row(rows.ratios + index * stride, ratios + (2 * index + 1) * stride, row_size);
      copy_row(rows.weights + index * stride, weights + 2 * index * stride, row_size);
    }
    this->multiply(table.surprisals, rows.ratios, of_surprisals_ + run.begin * stride, run.size(),
                   stride);
    pairs.hold(run.size());
  }

  FCL_OUTLINE void send_extended(const Edge& edge, SumTable& table, Sums& pairs) {
    T *inheritance = extended.operands[0], *marginals = extended.operands[1];
    extended.read_belief(planes_.messages, edge);
    extended.fill(inheritance, edge, [&](Index at) FCL_LAMBDA { return inherited(edge, at); });
    extended.fill(marginals, edge, [&](Index at) FCL_LAMBDA { return marginal_above(edge, at); });
    extended.weigh_parent(table, edge, [&](Index at) FCL_LAMBDA {
      return load(planes_.marginals + edge.above + at) != 0 ? broadcast(T(1)) : V{};
    });
    const auto& by_child = table.by_child();
    T* by_term = pairs.next_terms();
    for (Index at = 0; at < row_size; at += kLanes) {
      const V reward = load(plane + edge.place + at);
      const auto add_pair = [&](Index term, Index above, V conditional) FCL_LAMBDA {
        const V joint = conditional * load(marginals + above);
        V share = conditional * load(inheritance + above);
        if (of_entropy_) share -= joint * logarithm(conditional);
        store(by_term + term * kLanes, load(by_term + term * kLanes) + share + joint * reward);
        return share;
      };
      store(spare + at,
            Layout::select(edge.linked, extended.for_each_parent(by_child, at, add_pair), V{}));
    }
    finish(edge, spare, row_size);
  }

  const bool of_entropy_;
  const T* const of_beliefs_;  // Only with labels in the lanes.
  T* const of_surprisals_;     // A row per edge.
  ExpectationPlanes<T> planes_{};
  const T* scales_ = nullptr;
};

}  // namespace fcl::FCL_TARGET::crf
