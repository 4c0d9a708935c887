// The gradient of the marginals, as in marginals_backward of reference.py.
//
// A labelling's reward is the sum of the incoming gradient over its labels. The way up finds each
// subtree's expected reward given its top label, and given its parent's (`expected`). On the way
// down, a pair (p, k) gets P(k | p) * (gradient[p] + marginal[p] * (reward[k] - expected[p])).
#pragma once

#include "crf/descent.h"

namespace fcl::FCL_TARGET::crf {

// Far above kLeastSum, because the gradient of a marginal's logarithm can itself be huge.
template <class T>
constexpr T kLeastSumForRewards = T(sizeof(T) == 4 ? 1e-8 : 1e-100);

template <class T>
struct RewardPlanes {
  Messages<const T> messages;
  const T* marginals;
  T* rewards;  // On the way down, each node's gradient takes the place of its rewards.
  T* expected;

  // Picks the labels of an edge's parent that are possible, but have to be done in log space.
  auto lost_in(const Edge& edge) const {
    return [sums = messages.sums + edge.place, above = marginals + edge.above](Index at) {
      return sums[at] < kLeastSumForRewards<T> && above[at] > 0;
    };
  }
};

template <class Layout>
class RewardsUpward : public Pass<Layout, Direction::kUp> {
  FCL_USING_PASS(Pass<Layout, Direction::kUp>);

 public:
  RewardsUpward(const Call<T>& call, const T* grad_marginals)
      : Base(call),
        grad_marginals_(grad_marginals),
        weighted_(this->allocate_rows(call, capacity)) {}

  FCL_OUTLINE void run(const Block& block, const RewardPlanes<T>& planes) {
    planes_ = planes;
    layout.begin_block(block);
    layout.read_from(block, grad_marginals_, false);
    this->walk(block, *this);
  }

 private:
  FCL_OUTLINE void visit_unlinked(const Edge& edge) const {
    if (edge.linked) return;
    if (edge.step->parent >= 0 && edge.step->first_child) {
      copy_row(planes_.rewards + edge.above, zeros, row_size);
    }
    if (edge.present) find_rewards(edge, row_size);
  }

  // Only differences of rewards matter, and centring them keeps those precise.
  template <class Size>
  FCL_INLINE const T* find_rewards(const Edge& edge, Size size) const {
    T* rewards = planes_.rewards + edge.place;
    const T *own = layout.read(edge, spare), *received = edge.step->wave == 0 ? zeros : rewards;
    V mean{};
    for (Index at = 0; at < size; at += kLanes) {
      const V marginal = load(planes_.marginals + edge.place + at);
      const V reward = marginal > 0 ? load(received + at) + load(own + at) : V{};
      store(rewards + at, reward);
      mean += reward * marginal;
    }
    mean = Layout::across_labels(mean, kSum);
    for (Index at = 0; at < size; at += kLanes) store(rewards + at, load(rewards + at) - mean);
    return rewards;
  }

  template <class Size>
  FCL_OUTLINE void send(Index count, Size size) {
    for (Index index = 0; index < count; ++index) {
      const T* rewards = find_rewards(edges[index], size);
      const T* weights = this->weights_of(edges[index], planes_.messages, size);
      for (Index at = 0; at < size; at += kLanes) {
        store(weighted_ + index * stride + at, load(weights + at) * load(rewards + at));
      }
    }
    multiply_by_tables(count);
    for (Index index = 0; index < count; ++index) {
      const Edge& edge = edges[index];
      const T* sums = planes_.messages.sums + edge.place;
      T *expected = planes_.expected + edge.place, *above = planes_.rewards + edge.above;
      for (Index at = 0; at < size; at += kLanes) {
        const V sum = load(sums + at), total = load(products + index * stride + at);
        store(expected + at, sum >= kLeastSumForRewards<T> ? total / sum : V{});
      }
      if (this->is_lost(sums, kLeastSumForRewards<T>, size)) redo_in_log_space(edge);
      const T* before = this->unless_empty(edge.step->first_child, above);
      for (Index at = 0; at < size; at += kLanes) {
        store(above + at,
              load(before + at) + Layout::select(edge.linked, load(expected + at), V{}));
      }
    }
  }

  FCL_OUTLINE void multiply_by_tables(Index count) {
    this->template for_each_table<SumProduct>(
        count, [] {},
        [&](Range run) FCL_LAMBDA {
          const Index at = run.begin * stride;
          layout.template send_up<SumProduct>(table, weighted_ + at, products + at, run.size(),
                                              stride);
        });
  }

  FCL_OUTLINE void redo_in_log_space(const Edge& edge) const {
    this->exact(edge, planes_.messages.weights, false)
        .for_each_pair(planes_.lost_in(edge),
                       [&](Index parent_at, Index at, Index, double conditional) {
                         planes_.expected[edge.place + parent_at] +=
                             T(conditional * planes_.rewards[edge.place + at]);
                       });
  }

  const T* const grad_marginals_;
  T* const weighted_;  // A row per edge.
  RewardPlanes<T> planes_{};
};

// An edge gives the pairs two rows: the terms without the child's reward, and those with.
template <class Layout>
class RewardsDownward : public Descent<Layout> {
  FCL_USING_PASS(Descent<Layout>);
  friend Pass<Layout, Direction::kDown>;
  using Base::pairs, Base::plane;

 public:
  RewardsDownward(const Call<T>& call, TableGradient<T> gradient) : Base(call, gradient, 2) {}

  FCL_OUTLINE void run(const Block& block, const RewardPlanes<T>& planes, T* of_emissions) {
    planes_ = planes;
    this->descend(block, *this, planes.rewards, of_emissions, true);
  }

 private:
  FCL_OUTLINE void visit_unlinked(const Edge& edge) const {
    if (!edge.present) return this->set_absent(edge);
    if (!edge.linked) set_gradient(edge, zeros, row_size);
  }

  // The terms with the child's reward sum to its marginal times that, which is all that a root has.
  template <class Size>
  FCL_INLINE void set_gradient(const Edge& edge, const T* shares, Size size) const {
    const T *marginals = planes_.marginals + edge.place, *rewards = plane + edge.place;
    // The shares sum to zero but for rounding, which would build up along a deep tree.
    const V excess = this->sum_of(shares, size);
    this->set(edge, size, [&](Index at) FCL_LAMBDA {
      return load(shares + at) + load(marginals + at) * (load(rewards + at) - excess);
    });
  }

  template <class Size>
  FCL_OUTLINE void send(Index count, Size size) {
    const auto [ratios, weights] = pairs.next_rows(layout, table, 2 * count);
    for (Index index = 0; index < count; ++index) {
      const Edge& edge = edges[index];
      const T* own = this->weights_of(edge, planes_.messages, size);
      const Index without = 2 * index * stride, with = without + stride;
      for (Index at = 0; at < size; at += kLanes) {
        const V sum = load(planes_.messages.sums + edge.place + at);
        const V factor = sum >= kLeastSumForRewards<T> ? 1 / sum : V{};
        const V marginal = load(planes_.marginals + edge.above + at);
        const V inherited =
            load(plane + edge.above + at) - marginal * load(planes_.expected + edge.place + at);
        store(ratios + without + at, Layout::select(edge.linked, inherited * factor, V{}));
        store(ratios + with + at, Layout::select(edge.linked, marginal * factor, V{}));
        store(weights + without + at, load(own + at));
        store(weights + with + at, load(own + at) * load(plane + edge.place + at));
      }
    }
    this->multiply_by_tables(count, ratios);
    for (Index index = 0; index < count; ++index) {
      const Edge& edge = edges[index];
      T* shares = this->products_of(index);
      for (Index at = 0; at < size; at += kLanes) {
        const V share = load(weights + 2 * index * stride + at) * load(shares + at);
        store(shares + at, Layout::select(edge.linked, share, V{}));
      }
      if (this->is_lost(planes_.messages.sums + edge.place, kLeastSumForRewards<T>, size)) {
        redo_in_log_space(edge, shares);
      }
      set_gradient(edge, shares, size);
    }
  }

  FCL_OUTLINE void redo_in_log_space(const Edge& edge, T* shares) const {
    const T *expected = planes_.expected + edge.place, *above = planes_.marginals + edge.above;
    this->exact(edge, planes_.messages.weights, false)
        .for_each_pair(
            planes_.lost_in(edge), [&](Index parent_at, Index at, Index entry, double conditional) {
              const double inherited =
                  plane[edge.above + parent_at] - above[parent_at] * expected[parent_at];
              shares[at] += T(conditional * inherited);
              pairs.add_one(this->table_of(edge) + entry,
                            conditional * (inherited + above[parent_at] * plane[edge.place + at]));
            });
  }

  RewardPlanes<T> planes_{};
};

}  // namespace fcl::FCL_TARGET::crf
