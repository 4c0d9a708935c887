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
    Index row, node, parent;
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
        capacity(min<Index>(kSamples == 1 ? 64 : 24, rows * structure.nodes)),
        edges(allocate<Edge>(call.workspace, capacity)),
        weights(allocate<T>(call.workspace, (capacity + 1) * stride)),
        products(allocate<T>(call.workspace, capacity * stride)) {}

  FCL_INLINE Index row_size() const { return layout.width() * kLanes; }
  FCL_INLINE Index place(Index row, Index node) const { return (node * rows + row) * row_size(); }

  FCL_INLINE Edge edge_of(const Step& step, Index row) const {
    const Samples present = layout.present(row, step.node);
    const Samples linked = step.parent < 0 ? 0 : present & layout.present(row, step.parent);
    return {row, step.node, step.parent, present, linked};
  }

  FCL_INLINE const T* table_of(Index row, Index node) const {
    return scores.transitions + table_offset(structure, row, node);
  }

  // Returns the top belief: +inf if any is NaN, and -inf if every label is forbidden.
  template <class Semiring>
  FCL_INLINE V weigh(const T* emissions, const T* incoming, T* result) const {
    V top = broadcast(-kInfinity<T>);
    for (Index at = 0; at < row_size(); at += kLanes) {
      const V belief = load(emissions + at) + load(incoming + at);
      top = max(top, min(belief, broadcast(kInfinity<T>)));
      if constexpr (!Semiring::kSums) store(result + at, belief);
    }
    top = Layout::across_labels(top, kLargest);
    if constexpr (Semiring::kSums) {
      const V shift = finite(top);
      for (Index at = 0; at < row_size(); at += kLanes) {
        // In this order, a huge emission does not swallow the messages.
        store(result + at, exponential(load(emissions + at) - shift + load(incoming + at)));
      }
    }
    return top;
  }

  static FCL_INLINE V finite(V top) { return top > -kInfinity<T> ? top : V{}; }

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

  const Structure structure;
  const Scores<const T> scores;
  Layout layout;
  Table<T> table;
  const Index rows, stride, capacity;
  Edge* const edges;
  T* const weights;  // A row per edge, and a spare.
  T* const products;
  Index count = 0;
};

}  // namespace fcl::FCL_TARGET::crf
