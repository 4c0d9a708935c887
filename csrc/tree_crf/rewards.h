// The gradient of the marginals, as in marginals_backward of reference.py.
//
// A labelling's reward is the sum of the incoming gradient over its labels. The way up finds each
// subtree's expected reward given its top label, and given its parent's (`expected`). On the way
// down, a pair (p, k) gets P(k | p) * (gradient[p] + marginal[p] * (reward[k] - expected[p])).
#pragma once

#include "tree_crf/gradients.h"
#include "tree_crf/pass.h"

namespace fcl::FCL_TARGET::crf {

template <class T>
struct RewardInputs {
  Messages<const T> messages;
  const T *marginals, *grad_marginals;  // Like the emissions.
  T *rewards, *expected;                // Planes like the messages'. The first starts at zero.
};

template <class Layout>
class Rewards : Pass<Layout> {
  using Base = Pass<Layout>;
  using Base::capacity, Base::count, Base::edges, Base::kLanes, Base::kSamples, Base::layout,
      Base::place, Base::products, Base::row_size, Base::scores, Base::stride, Base::structure,
      Base::table, Base::weights;
  using typename Base::Edge;
  using T = typename Layout::Scalar;
  using V = Vector<T>;

  // Far above kLeastSum, because the gradient of a marginal's logarithm can itself be huge.
  static constexpr T kLeast = T(sizeof(T) == 4 ? 1e-8 : 1e-100);

 public:
  // With `result`, it goes down.
  Rewards(const Call<T>& call, RewardInputs<T> inputs, T* result, TableGradient<T> gradient)
      : Base(call, false, result, !result),
        inputs_(inputs),
        marginals_(reading(call, inputs.marginals), false, nullptr),
        incoming_(reading(call, inputs.grad_marginals), false, nullptr),
        pairs_(call, table, gradient),
        ratios_(allocate<T>(call.workspace, capacity * stride)),
        lost_(allocate<bool>(call.workspace, capacity)) {}

  void go_up(const Block& block) {
    layout.begin_block(block);
    marginals_.begin_block(block);
    incoming_.begin_block(block);
    for (const Step* step = block.begin; step != block.end; ++step) {
      if (step->starts_wave) flush_up();
      const auto [first, end] = rows_of(structure, block, *step);
      for (Index row = first; row < end; ++row) visit_up(this->edge_of(step, row));
    }
    flush_up();
  }

  void go_down(const Block& block) {
    layout.begin_block(block);
    marginals_.begin_block(block);
    for (const Step* step = block.end; step != block.begin;) {
      pairs_.begin_step(*--step);
      const auto [first, end] = rows_of(structure, block, *step);
      for (Index row = first; row < end; ++row) visit_down(this->edge_of(step, row));
      if (step->starts_wave) flush_down();
    }
    add_pairs();
    layout.end_block(block);
  }

 private:
  static Call<T> reading(Call<T> call, const T* array) {
    call.scores.emissions = array;
    return call;
  }

  // The layouts pad with -inf.
  static FCL_INLINE V probability(const T* marginals) {
    return load(marginals) < 0 ? V{} : load(marginals);
  }

  FCL_INLINE T* rewards_of(const Edge& edge) const {
    return inputs_.rewards + place(edge.row, edge.step->node);
  }

  FCL_INLINE void scale_by_rewards(const Edge& edge, T* row) const {
    const T* rewards = rewards_of(edge);
    for (Index at = 0; at < row_size(); at += kLanes) {
      store(row + at, load(row + at) * load(rewards + at));
    }
  }

  void visit_up(const Edge& edge) {
    if (!edge.present) return;
    // Only differences of rewards matter, and centring them keeps those precise.
    const T* marginals = marginals_.emissions(edge.row, edge.step->node);
    const T* own = incoming_.emissions(edge.row, edge.step->node);
    T* rewards = rewards_of(edge);
    V mean{};
    for (Index at = 0; at < row_size(); at += kLanes) {
      const V reward = load(marginals + at) > 0 ? load(rewards + at) + load(own + at) : V{};
      store(rewards + at, reward);
      mean += reward * probability(marginals + at);
    }
    mean = Layout::across_labels(mean, kSum);
    for (Index at = 0; at < row_size(); at += kLanes)
      store(rewards + at, load(rewards + at) - mean);

    if (!edge.linked) return;
    if (this->table_of(edge) != table.scores || count == capacity) flush_up();
    this->template use_table<SumProduct>(edge);
    this->template find_beliefs<SumProduct>(edge, inputs_.messages.incoming,
                                            weights + count * stride);
    edges[count++] = edge;
  }

  void flush_up() {
    if (count == 0) return;
    exponentiate(weights, count, row_size(), stride);
    for (Index index = 0; index < count; ++index)
      scale_by_rewards(edges[index], weights + index * stride);
    layout.template send_up<SumProduct>(table, weights, products, count, stride);
    for (Index index = 0; index < count; ++index) {
      const Edge edge = edges[index];
      const Index here = place(edge.row, edge.step->node);
      const T* above = marginals_.emissions(edge.row, edge.step->parent);
      T* expected = inputs_.expected + here;
      MaskOf<V> lost{};
      for (Index at = 0; at < row_size(); at += kLanes) {
        const V sum = load(inputs_.messages.sums + here + at);
        store(expected + at, sum >= kLeast ? load(products + index * stride + at) / sum : V{});
        lost |= (sum < kLeast) & (load(above + at) > 0);
      }
      if (any(lost)) {
        for_each_lost_pair(edge, [&](Index parent_at, Index at, Index, double conditional) {
          expected[parent_at] += T(conditional * rewards_of(edge)[at]);
        });
      }
      T* received = inputs_.rewards + place(edge.row, edge.step->parent);
      for (Index at = 0; at < row_size(); at += kLanes) {
        store(received + at,
              load(received + at) + Layout::select(edge.linked, load(expected + at), V{}));
      }
    }
    count = 0;
  }

  // An edge takes two rows of the products: the terms without the child's reward, and those with.
  void visit_down(const Edge& edge) {
    if (!edge.linked) return set_gradient(edge, this->zeros);
    if (this->table_of(edge) != table.scores || count + 2 > capacity) add_pairs();
    this->template use_table<SumProduct>(edge);
    T *row = weights + count * stride, *ratios = ratios_ + count * stride;
    this->template find_beliefs<SumProduct>(edge, inputs_.messages.incoming, row);
    const Index here = place(edge.row, edge.step->node);
    const T* above = marginals_.emissions(edge.row, edge.step->parent);
    MaskOf<V> lost{};
    for (Index at = 0; at < row_size(); at += kLanes) {
      const V sum = load(inputs_.messages.sums + here + at), marginal = probability(above + at);
      const V inherited = layout.marginal(edge.row, edge.step->parent, at / kLanes) -
                          marginal * load(inputs_.expected + here + at);
      const V factor = sum >= kLeast ? 1 / sum : V{};
      store(ratios + at, Layout::select(edge.linked, inherited * factor, V{}));
      store(ratios + stride + at, Layout::select(edge.linked, marginal * factor, V{}));
      store(row + stride + at, load(row + at));
      lost |= (sum < kLeast) & (marginal > 0);
    }
    lost_[count] = any(lost);
    edges[count] = edge;
    count += 2;
  }

  void flush_down() {
    const Index first = finished_;
    if (first == count) return;
    exponentiate(weights + first * stride, count - first, row_size(), stride);
    layout.send_down(table, ratios_ + first * stride, products, (count - first) / 2, 2 * stride);
    for (; finished_ < count; finished_ += 2) {
      const Edge edge = edges[finished_];
      T *own = weights + finished_ * stride, *shares = products + (finished_ - first) * stride;
      scale_by_rewards(edge, own + stride);
      for (Index at = 0; at < row_size(); at += kLanes) {
        store(shares + at, Layout::select(edge.linked, load(own + at) * load(shares + at), V{}));
      }
      if (lost_[finished_]) redo_in_log_space(edge, shares);
      set_gradient(edge, shares);
    }
  }

  void add_pairs() {
    flush_down();
    pairs_.add(layout, ratios_, weights, count, stride);
    count = finished_ = 0;
  }

  // The terms with the child's reward sum to its marginal times that, which is all that a root has.
  FCL_INLINE void set_gradient(const Edge& edge, const T* shares) {
    const T* marginals =
        edge.present ? marginals_.emissions(edge.row, edge.step->node) : this->zeros;
    for (Index at = 0; at < row_size(); at += kLanes) {
      const V gradient =
          load(shares + at) + probability(marginals + at) * load(rewards_of(edge) + at);
      layout.set_marginal(edge.row, edge.step->node, at / kLanes,
                          Layout::select(edge.present, gradient, V{}));
    }
  }

  void redo_in_log_space(const Edge& edge, T* shares) {
    const T* expected = inputs_.expected + place(edge.row, edge.step->node);
    const T* above = marginals_.emissions(edge.row, edge.step->parent);
    for_each_lost_pair(edge, [&](Index parent_at, Index at, Index entry, double conditional) {
      const V of_parent = layout.marginal(edge.row, edge.step->parent, parent_at / kLanes);
      const double inherited =
          of_parent[parent_at % kLanes] - above[parent_at] * expected[parent_at];
      shares[at] += T(conditional * inherited);
      pairs_.add_one(entry, conditional * (inherited + above[parent_at] * rewards_of(edge)[at]));
    });
  }

  template <class Body>
  __attribute__((noinline)) void for_each_lost_pair(const Edge& edge, const Body& body) {
    const T* sums = inputs_.messages.sums + place(edge.row, edge.step->node);
    const T* above = marginals_.emissions(edge.row, edge.step->parent);
    this->for_each_exact_pair(
        edge, inputs_.messages.incoming,
        [&](Index at) { return sums[at] < kLeast && above[at] > 0; }, body);
  }

  const RewardInputs<T> inputs_;
  Layout marginals_, incoming_;
  PairSums<T> pairs_;
  T* const ratios_;
  bool* const lost_;
  Index finished_ = 0;
};

}  // namespace fcl::FCL_TARGET::crf
