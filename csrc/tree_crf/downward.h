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
        gradient_(gradient),
        ratios_(allocate<T>(call.workspace, capacity * stride)),
        lost_(allocate<bool>(call.workspace, capacity)),
        pairs_(gradient.totals || gradient.in_place
                   ? allocate_zeros<T>(call.workspace, table.size * table.stride)
                   : nullptr) {}

  void run(const Block& block) {
    layout.begin_block(block);
    const Index table_size = table.size * table.size;
    for (const Step* step = block.end; step != block.begin;) {
      --step;
      if (gradient_.clear_each) clear(gradient_.in_place + step->node * table_size, table_size);
      const auto [first, end] = rows_of(structure, block, *step);
      for (Index row = first; row < end; ++row) visit(this->edge_of(*step, row));
      if (step->starts_wave) flush();
    }
    add_pairs();
    layout.end_block(block);
  }

 private:
  FCL_INLINE void visit(const Edge& edge) {
    if (!edge.present) {
      for (Index vector = 0; vector < layout.width(); ++vector) {
        layout.set_marginal(edge.row, edge.node, vector, V{});
      }
      return;
    }
    if (edge.linked) {
      const T* wanted = this->table_of(edge.row, edge.node);
      if (wanted != table.scores || count == capacity) add_pairs();
      if (wanted != table.scores) table.template prepare<SumProduct>(wanted);
    }
    T* row = weights + count * stride;
    const Index here = place(edge.row, edge.node);
    this->template weigh<SumProduct>(layout.emissions(edge.row, edge.node),
                                     messages_.incoming + here, row);
    if (!edge.linked) return set_marginals(edge, row);

    MaskOf<V> lost{};
    for (Index vector = 0; vector < layout.width(); ++vector) {
      const V above = layout.marginal(edge.row, edge.parent, vector);
      const V parent = Layout::select(edge.linked, above, V{});
      const V sum = load(messages_.sums + here + vector * kLanes);
      const auto low = sum < kLeastSum<T>;
      store(ratios_ + count * stride + vector * kLanes, low | (parent == 0) ? V{} : parent / sum);
      lost |= low & (parent != 0);
    }
    lost_[count] = any(lost);
    edges[count++] = edge;
  }

  // Normalising each node afresh stops rounding from building up along a deep tree.
  FCL_INLINE void set_marginals(const Edge& edge, const T* shares) {
    V sum{};
    for (Index at = 0; at < row_size(); at += kLanes) sum += load(shares + at);
    sum = Layout::across_labels(sum, kSum);
    const V factor = sum == 0 ? V{} : Layout::per_sample(scales_ + edge.row * kSamples) / sum;
    for (Index vector = 0; vector < layout.width(); ++vector) {
      const V marginal = load(shares + vector * kLanes) * factor;
      layout.set_marginal(edge.row, edge.node, vector, Layout::select(edge.present, marginal, V{}));
    }
  }

  // Finishes the waiting edges' marginals. The edges stay until there are enough for add_pairs.
  void flush() {
    if (finished_ == count) return;
    layout.send_down(table, ratios_ + finished_ * stride, products, count - finished_, stride);
    for (T* shares = products; finished_ < count; ++finished_, shares += stride) {
      const Edge& edge = edges[finished_];
      for (Index at = 0; at < row_size(); at += kLanes) {
        const V own = load(weights + finished_ * stride + at);
        store(shares + at, Layout::select(edge.linked, own * load(shares + at), own));
      }
      if (lost_[finished_]) redo_in_log_space(edge, shares);
      set_marginals(edge, shares);
    }
  }

  void add_pairs() {
    flush();
    if (count > 0 && pairs_) {
      layout.pair(table, ratios_, weights, pairs_, count, stride);
      const Index offset = table.scores - scores.transitions;
      if (gradient_.totals) {
        add_weighted_pairs(gradient_.totals + offset);
      } else {
        add_weighted_pairs(gradient_.in_place + offset);
      }
    }
    count = finished_ = 0;
  }

  template <class Total>
  FCL_INLINE void add_weighted_pairs(Total* __restrict totals) const {
    const Index size = kSamples == 1 ? table.size : layout.width();
    for (Index parent = 0; parent < size; ++parent, totals += size) {
      const T* pairs = pairs_ + parent * table.stride;
      const T* table_weights = table.weights + parent * table.stride;
      for (Index label = 0; label < size; ++label) {
        totals[label] += pairs[label] * table_weights[label];
      }
    }
  }

  // Adds the pairs of the parent's labels whose sums underflowed, and whose ratios are zero.
  __attribute__((noinline)) void redo_in_log_space(const Edge& edge, T* shares) {
    const Index size = structure.label_count, here = place(edge.row, edge.node);
    const T* emissions = layout.emissions(edge.row, edge.node);
    for (int lane = 0; lane < kSamples; ++lane) {
      for (Index parent = 0; parent < size && edge.linked >> lane & 1; ++parent) {
        const Index at = Layout::offset(parent, lane);
        if (!(messages_.sums[here + at] < kLeastSum<T>)) continue;
        const T marginal = layout.marginal(edge.row, edge.parent, at / kLanes)[at % kLanes];
        if (marginal == 0) continue;
        const T* transitions = table.scores + parent * size;
        const typename Base::ExactSum sum{transitions, emissions, messages_.incoming + here, lane};
        const double log_sum = sum.log_sum(size);
        for (Index label = 0; label < size; ++label) {
          const double gap = sum.term(label) - log_sum;
          if (!(gap > -kExpLimit<T>)) continue;
          const double pair = marginal * __builtin_exp(gap);
          shares[Layout::offset(label, lane)] += T(pair);
          gradient_.add(transitions - scores.transitions + label, pair);
        }
      }
    }
  }

  const Messages<const T> messages_;
  const T* const scales_;
  const TableGradient<T> gradient_;
  T* const ratios_;   // A row per edge.
  bool* const lost_;  // One per edge.
  T* const pairs_;
  Index finished_ = 0;
};

}  // namespace fcl::FCL_TARGET::crf
