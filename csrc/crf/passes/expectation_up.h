// The upward half of the expectation semiring (Li and Eisner, 2009), which gives the entropy, its
// gradient and the gradient of the marginals.
//
// A labelling has a *reward*. For the gradient of the marginals, that is the sum of the incoming
// gradient over its labels. For the entropy, it is the surprisal: the sum of
// -log P(label | parent's label) over its nodes. This pass finds each subtree's expected reward
// given its top label (`rewards`), and given the label of its parent (`expected`).
//
// On a plain edge, the surprisal is log sums[p] - log table weight[p][k] - log weights[k]. The
// last term joins the child's rewards, the second has a table of its own, and the first is added
// only as `expected` reaches the parent.
#pragma once

#include "crf/passes/extended_edge.h"
#include "crf/passes/pass.h"

namespace fcl::FCL_TARGET::crf {

template <class T>
struct ExpectationPlanes {
  Messages<const T> messages;
  const T* marginals;
  T* rewards;  // On the way down, each node's gradient takes the place of its rewards.
  T* expected;
};

template <class Layout>
class ExpectationUpPass : public Pass<Layout, Direction::kUp> {
  FCL_USING_PASS(Pass<Layout, Direction::kUp>);
  using SumTable = Table<Layout, SumProduct>;

 public:
  // Without `grad_marginals`, the reward is the surprisal.
  ExpectationUpPass(const Call<T>& call, const T* grad_marginals)
      : Base(call, !grad_marginals),
        totals(call),
        grad_marginals_(grad_marginals),
        weighted_(this->allocate_rows(call, 2 * capacity)),
        extended_(call) {}

  FCL_OUTLINE void run(const Block& block, const ExpectationPlanes<T>& planes) {
    planes_ = planes;
    layout.begin_block(block);
    if (grad_marginals_) layout.read_from(block, grad_marginals_);
    this->walk(block, *this);
  }

  Totals<Layout> totals;  // The expected rewards.

 private:
  FCL_OUTLINE void visit_unlinked(const Edge& edge) const {
    if (edge.linked) return;
    if (edge.step->parent >= 0 && edge.step->first_child) {
      copy_row(planes_.rewards + edge.above, zeros, row_size);
    }
    if (edge.present) find_rewards(edge, row_size);
  }

  // The part of the surprisal that belongs to the node alone. For a root, that is all of it.
  FCL_OUTLINE const T* find_own_surprisals(const Edge& edge) const {
    const T* marginals = planes_.marginals + edge.place;
    const T* weights = edge.linked ? planes_.messages.weights + edge.place : marginals;
    const bool is_extended = edge.linked && planes_.messages.is_extended(edge.place);
    apply_in_groups<T>(
        row_size,
        [&](Index at) FCL_LAMBDA {
          return Layout::select(edge.linked, is_extended ? broadcast(T(1)) : load(weights + at),
                                load(marginals + at));
        },
        kLogarithms, [&](Index at, V logs) FCL_LAMBDA { store(spare + at, -logs); });
    return spare;
  }

  // The mean goes to the total. That keeps the differences, which are all that matter, precise.
  template <class Size>
  FCL_INLINE const T* find_rewards(const Edge& edge, Size size) const {
    T* rewards = planes_.rewards + edge.place;
    const T* marginals = planes_.marginals + edge.place;
    const T* own = grad_marginals_ ? layout.read(edge, spare) : find_own_surprisals(edge);
    const T* received = edge.step->wave == 0 ? zeros : rewards;
    V mean{};
    for (Index at = 0; at < size; at += kLanes) {
      const V marginal = load(marginals + at);
      const V reward = marginal > 0 ? load(received + at) + load(own + at) : V{};
      store(rewards + at, reward);
      mean += reward * marginal;
    }
    mean = Layout::across_labels(mean, kSum);
    for (Index at = 0; at < size; at += kLanes) store(rewards + at, load(rewards + at) - mean);
    totals.add(edge.row, edge.present, mean);
    return rewards;
  }

  template <class Size>
  FCL_INLINE void receive(const Edge& edge, const T* message, Size size) const {
    T* above = planes_.rewards + edge.above;
    const T* before = Base::template choose<const T>(edge.step->first_child, zeros, above);
    for (Index at = 0; at < size; at += kLanes) {
      store(above + at, load(before + at) + Layout::select(edge.linked, load(message + at), V{}));
    }
  }

  // The second half of `weighted_` and of `products` is for the table's surprisals. The messages
  // arrive in the order of the steps, as the first must initialise its parent's row.
  template <class Size>
  FCL_OUTLINE void send(Index count, Size size) {
    const Index half = capacity * stride;
    Index plain = 0;
    this->for_each_table(count, [&](SumTable& table, Range run) FCL_LAMBDA {
      const Index first = plain;
      for (Index index = run.begin; index < run.end; ++index) {
        const Edge& edge = edges[index];
        const T *rewards = find_rewards(edge, size),
                *weights = planes_.messages.weights + edge.place;
        if (planes_.messages.is_extended(edge.place)) {
          expect_extended(edge, table);
          continue;
        }
        T* weighted = weighted_ + plain++ * stride;
        for (Index at = 0; at < size; at += kLanes)
          store(weighted + at, load(weights + at) * load(rewards + at));
        if (!grad_marginals_) copy_row(weighted + half, weights, size);
      }
      multiply(table.weights, first * stride, plain - first);
      if (!grad_marginals_) multiply(table.surprisals, half + first * stride, plain - first);
    });
    const T* product = products;
    for (Index index = 0; index < count; ++index) {
      const Edge& edge = edges[index];
      const T* message = planes_.expected + edge.place;
      if (!planes_.messages.is_extended(edge.place)) {
        message = expect_plain(edge, product, grad_marginals_ ? zeros : product + half, size);
        product += stride;
      }
      receive(edge, message, size);
    }
  }

  FCL_OUTLINE void multiply(const PaddedTable<T>& table, Index at, Index count) const {
    if (count)
      layout.template send_up<SumProduct>(table, weighted_ + at, products + at, count, stride);
  }

  // Returns the message to the parent.
  template <class Size>
  FCL_INLINE const T* expect_plain(const Edge& edge, const T* of_rewards, const T* of_table,
                                   Size size) const {
    const T* sums = planes_.messages.sums + edge.place;
    T* expected = planes_.expected + edge.place;
    for (Index at = 0; at < size; at += kLanes) {
      const V sum = load(sums + at);
      store(expected + at, sum > 0 ? (load(of_rewards + at) + load(of_table + at)) / sum : V{});
    }
    return grad_marginals_ ? expected : add_logarithms(expected, sums);
  }

  FCL_OUTLINE const T* add_logarithms(const T* row, const T* sums) const {
    apply_in_groups<T>(
        row_size, [&](Index at) FCL_LAMBDA { return load(sums + at); }, kLogarithms,
        [&](Index at, V logs) FCL_LAMBDA { store(spare + at, load(row + at) + logs); });
    return spare;
  }

  FCL_OUTLINE void expect_extended(const Edge& edge, SumTable& table) const {
    T *rewards = extended_.operands[0], *possible = extended_.operands[1];
    extended_.read_belief(planes_.messages, edge);
    extended_.fill(rewards, edge,
                   [&](Index at) FCL_LAMBDA { return load(planes_.rewards + edge.place + at); });
    extended_.fill(possible, edge,
                   [&](Index at) FCL_LAMBDA { return load(planes_.marginals + edge.above + at); });
    const auto& pairs = table.by_parent();
    for (Index at = 0; at < row_size; at += kLanes) {
      V expected{};
      if (any(load(possible + at) > 0)) {
        const Extended<V> message = extended_.message(pairs, at);
        const V factor = message.mantissa > 0 ? 1 / message.mantissa : V{};
        expected = reduce(pairs.terms_of(at), V{}, kSum, [&](Index term) FCL_LAMBDA {
          const V conditional = extended_.weight_of(pairs, term, message.exponent) * factor;
          const V reward = load(rewards + pairs.offset(term));
          return conditional * (grad_marginals_ ? reward : reward - logarithm(conditional));
        });
      }
      store(planes_.expected + edge.place + at, expected);
    }
  }

  const T* const grad_marginals_;
  T* const weighted_;  // Two rows per edge.
  const ExtendedEdge<Layout> extended_;
  ExpectationPlanes<T> planes_{};
};

}  // namespace fcl::FCL_TARGET::crf
