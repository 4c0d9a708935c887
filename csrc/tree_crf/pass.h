// What the upward and the downward pass have in common.
//
// A node's belief in a label is its emission plus `incoming`, the sum of its children's messages
// in log space. Its weights are exp(belief - top), and the table's weights turn these into `sums`,
// whose logarithm is the next message. So an edge costs a product, and one exponential and one
// logarithm per label. Each `top` goes to the sample's total, which is kept in double precision.
#pragma once

#include "tree_crf/layouts.h"

namespace fcl::FCL_TARGET::crf {

// Underflow takes less than the smallest normal number from each term, which a sum above this
// cannot notice. A smaller one is redone in log space.
template <class T>
constexpr T kLeastSum = T(sizeof(T) == 4 ? 1e-25 : 1e-280);

// What the upward pass leaves for the downward one, each [node][row]. After maxima, `incoming`
// holds the beliefs, and -inf for absent nodes.
template <class T>
struct Messages {
  T* incoming;
  T* sums;
};

template <class Layout>
class alignas(64) Pass {  // Jobs lie side by side, and must not share a cache line.
 protected:
  using T = typename Layout::Scalar;
  using V = Vector<T>;
  static constexpr int kLanes = Layout::kLanes, kSamples = Layout::kSamples;

  // A row whose node waits for the next product.
  struct Edge {
    Index row;
    const Step* step;
    Samples present, linked;  // Linked samples have the parent too. The others are roots.
  };

  Pass(const Call<T>& call, bool clamp, T* output, bool upward)
      : structure(call.structure),
        scores(call.scores),
        layout(call, clamp, output),
        table(call, upward && kSamples == 1),
        rows(call.plan.rows),
        stride(spaced<T>(call.plan.row_size)),
        // Products are at their best by 64 rows. Rows of many samples are long, and need fewer.
        capacity(min<Index>(kSamples == 1 ? 64 : 24, 2 * rows * structure.nodes)),
        // Far enough for a load from memory to arrive, if the steps jump around in it.
        lookahead(structure.own_trees ? 8 : ceil_div(16, call.plan.block_rows)),
        edges(allocate<Edge>(call.workspace, capacity)),
        weights(allocate<T>(call.workspace, (capacity + 1) * stride)),
        products(allocate<T>(call.workspace, capacity * stride)),
        zeros(allocate_zeros<T>(call.workspace, call.plan.row_size)) {}

  FCL_INLINE Index row_size() const { return layout.width() * kLanes; }
  FCL_INLINE Index place(Index row, Index node) const { return (node * rows + row) * row_size(); }

  FCL_INLINE Edge edge_of(const Step* step, Index row) const {
    const Samples present = layout.present(row, step->node);
    const Samples linked = step->parent < 0 ? 0 : present & layout.present(row, step->parent);
    return {row, step, present, linked};
  }

  // Without a branch, which the shape of a tree would keep from being predicted.
  FCL_INLINE const T* unless_empty(bool empty, const T* row) const {
    const T* const choices[] = {row, zeros};
    return choices[empty];
  }

  // A leaf has no messages to keep, unless it is a root and so has the start scores.
  FCL_INLINE const T* incoming_of(const Edge& edge, const T* plane) const {
    const bool empty = edge.step->leaf & (edge.linked == edge.present);
    return unless_empty(empty, plane + place(edge.row, edge.step->node));
  }

  FCL_INLINE const T* table_of(const Edge& edge) const {
    return scores.transitions + table_offset(structure, edge.row, edge.step->node);
  }

  // Returns whether the table has changed. No edge may be waiting for the old one.
  template <class Semiring>
  FCL_INLINE bool use_table(const Edge& edge) {
    if (table_of(edge) == table.scores) return false;
    table.template prepare<Semiring>(table_of(edge));
    return true;
  }

  // Stores the beliefs, for sums less their top. That is +inf if any is NaN, and -inf if every
  // label is forbidden. The exponentials come later, when many rows can overlap their latency.
  template <class Semiring>
  FCL_INLINE V find_beliefs(const Edge& edge, const T* plane, T* result) const {
    const T* emissions = layout.unpadded_emissions(edge.row, edge.step->node);
    const T* incoming = incoming_of(edge, plane);
    V top = broadcast(-kInfinity<T>);
    for (Index at = 0; at < row_size(); at += kLanes) {
      const V belief = layout.pad(load(emissions + at), at) + load(incoming + at);
      top = max(top, nan_to_infinity(belief));
      if constexpr (!Semiring::kSums) store(result + at, belief);
    }
    top = Layout::across_labels(top, kLargest);
    for (Index at = 0; Semiring::kSums && at < row_size(); at += kLanes) {
      // In this order, a huge emission does not swallow the messages.
      store(result + at, layout.pad(load(emissions + at), at) - finite(top) + load(incoming + at));
    }
    return top;
  }

  FCL_INLINE V sum_of(const T* row) const {
    V sum = load(row);
    for (Index at = kLanes; at < row_size(); at += kLanes) sum += load(row + at);
    return Layout::across_labels(sum, kSum);
  }

  static FCL_INLINE V finite(V top) { return max(top, broadcast(-kLargestFinite<T>)); }

  // The terms of one sample's message to one label of the parent, in log space.
  struct ExactSum {
    const T *transitions, *emissions, *incoming;
    int lane;

    double term(Index label) const {
      const Index at = Layout::offset(label, lane);
      return double(transitions[label]) + emissions[at] + incoming[at];
    }

    double log_sum(Index size) const {
      double top = -kInfinity<double>, sum = 0;
      for (Index label = 0; label < size; ++label) top = max(top, term(label));
      if (top == -kInfinity<double>) return top;
      for (Index label = 0; label < size; ++label) {
        const double gap = term(label) - top;
        if (gap > -40) sum += gap < 0 ? __builtin_exp(gap) : 1;  // The rest are below rounding.
      }
      return sum > 1 ? top + __builtin_log(sum) : top;
    }
  };

  // For the parent's labels that `is_lost` picks by their offset in a row, calls
  // body(that offset, the child label's, the entry in the table, P(child's label | parent's)).
  template <class IsLost, class Body>
  void for_each_exact_pair(const Edge& edge, const T* plane, const IsLost& is_lost,
                           const Body& body) const {
    const Index size = structure.label_count;
    const T* emissions = layout.emissions(edge.row, edge.step->node);
    for (int lane = 0; lane < kSamples; ++lane) {
      for (Index parent = 0; parent < size && edge.linked >> lane & 1; ++parent) {
        const Index parent_at = Layout::offset(parent, lane);
        if (!is_lost(parent_at)) continue;
        const ExactSum sum{table.scores + parent * size, emissions, incoming_of(edge, plane), lane};
        const double log_sum = sum.log_sum(size);
        for (Index label = 0; label < size; ++label) {
          const double gap = sum.term(label) - log_sum;
          if (!(gap > kLeastExponent<T>)) continue;
          body(parent_at, Layout::offset(label, lane), parent * size + label, __builtin_exp(gap));
        }
      }
    }
  }

  const Structure structure;
  const Scores<const T> scores;
  Layout layout;
  Table<T> table;
  const Index rows, stride, capacity, lookahead;
  Edge* const edges;
  T* const weights;  // A row per edge, and a spare.
  T* const products;
  const T* const zeros;  // A row.
  Index count = 0;
};

}  // namespace fcl::FCL_TARGET::crf
