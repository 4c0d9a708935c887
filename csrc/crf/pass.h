// What the passes have in common: a walk over a block that hands them its edges in batches.
//
// A node's belief in a label is its emission plus `incoming`, the sum of its children's messages
// in log space. Its weights are exp(belief - top), and the table's weights turn these into `sums`,
// whose logarithm is the next message. So an edge costs a product, and one exponential and one
// logarithm per label. Each `top` goes to the sample's total, which is kept in double precision.
#pragma once

#include "crf/exact.h"

namespace fcl::FCL_TARGET::crf {

// The planes that the upward pass leaves for the others, and how it made them.
//
// A node's row of `weights` first collects `incoming`. It keeps that if any of the node's sums is
// below `least`, for log space to start from. After maxima, it holds the beliefs, or -inf for an
// absent node.
template <class T>
struct Messages {
  T* weights;
  T* sums;  // Null if no other pass needs them.
  std::remove_const_t<T> least = kLeastSum<std::remove_const_t<T>>;
  bool clamp = false;  // Do nodes take only their given labels?
};

template <class Layout, Direction Way>
class alignas(64) Pass {  // Jobs lie side by side, and must not share a cache line.
 public:
  static constexpr Direction kDirection = Way;

 protected:
  using T = typename Layout::Scalar;
  using V = Vector<T>;
  static constexpr int kLanes = kLanesOf<T>, kSamples = Layout::kSamples;

  explicit Pass(const Call<T>& call)
      : structure(call.structure),
        scores(call.scores),
        layout(call, Way == Direction::kUp),
        table(call, Way == Direction::kUp && kSamples == 1),
        row_size(call.plan.row_size),
        stride(spaced<T>(row_size)),
        capacity(batch_capacity(call)),
        edges(allocate<Edge>(call.workspace, capacity)),
        products(allocate_rows(call, 2 * capacity)),
        spare(allocate_rows(call, 1)),
        zeros(allocate_zeros<T>(call.workspace, row_size)),
        exact_emissions_(allocate_rows(call, 1)) {}

  T* allocate_rows(const Call<T>& call, Index count) const {
    return allocate<T>(call.workspace, count * stride);
  }

  // Calls pass.send(count, row size) whenever `edges` holds a batch, all of one wave. A row with
  // roots, or without an edge, first goes to pass.visit_unlinked.
  template <class Self>
  FCL_INLINE void walk(const Block& block, Self& pass) {
    const auto send = [&](Index count) FCL_LAMBDA {
      with_row_size<T>(row_size, [&](auto size) FCL_LAMBDA { pass.send(count, size); });
    };
    Cursor<Way> cursor(block, row_size);
    Index count = 0, wave = 0;
    for (; !cursor.is_done(); cursor.advance()) {
      if (count == capacity || (cursor.step().wave != wave && count)) send(std::exchange(count, 0));
      wave = cursor.step().wave;
      if (cursor.starts_step()) pass.begin_step(cursor.step());
      Edge& edge = edges[count] = cursor.edge();
      prefetch_edge(edge, cursor.starts_step());
      edge.present = layout.present(edge.row, edge.step->node);
      const Index parent = edge.step->parent;
      edge.linked = parent < 0 ? 0 : edge.present & layout.present(edge.row, parent);
      if (__builtin_expect(edge.linked != edge.present || !edge.linked, false)) {
        pass.visit_unlinked(edge);
      }
      count += edge.linked != 0;
    }
    if (count) send(count);
  }

  void begin_step(const Step&) const {}

  FCL_INLINE Index table_of(const Edge& edge) const {
    return table_offset(structure, edge.row, edge.step->node);
  }

  // Calls body(range) on each run of a batch's edges that share a table, once `table` is theirs.
  // Calls leave() before `table` changes.
  template <class Semiring, class Leave, class Body>
  FCL_INLINE void for_each_table(Index count, const Leave& leave, const Body& body) {
    for (Index first = 0, end; first < count; first = end) {
      const Index offset = table_of(edges[first]);
      end = structure.tables == Tables::kShared ? count : first + 1;
      while (end < count && table_of(edges[end]) == offset) ++end;
      if (offset != table.offset) {
        leave();
        table.template prepare<Semiring>(offset);
      }
      body(Range{first, end});
    }
  }

  // Without a branch, which the shape of a tree would keep from being predicted.
  FCL_INLINE const T* unless_empty(bool empty, const T* row) const {
    const T* const choices[] = {row, zeros};
    return choices[empty];
  }

  // A leaf has no messages to keep, unless it is a root and so has the start scores.
  FCL_INLINE const T* incoming_of(const Edge& edge, const T* plane) const {
    return edge.step->wave == 0 && edge.linked == edge.present ? zeros : plane + edge.place;
  }

  // The largest belief in each lane, or +inf if any is NaN. Calls keep(offset, beliefs) on the way.
  template <class Size, class Keep>
  FCL_INLINE V find_tops(const T* emissions, const T* incoming, Size size, const Keep& keep) const {
    V top = broadcast(-kInfinity<T>);
    for (Index at = 0; at < size; at += kLanes) {
      const V beliefs = layout.pad(load(emissions + at), at) + load(incoming + at);
      top = max(top, nan_to_infinity(beliefs));
      keep(at, beliefs);
    }
    return top;
  }

  // Stores the beliefs less their top, which it returns. That is +inf if any is NaN, and -inf if
  // every label is forbidden. Exponentials come later, when many rows can hide their latency.
  template <class Size>
  FCL_INLINE V find_beliefs(const T* emissions, const T* incoming, T* result, Size size) const {
    const V top = Layout::across_labels(
        find_tops(emissions, incoming, size, [](Index, V) FCL_LAMBDA {}), kLargest);
    for (Index at = 0; at < size; at += kLanes) {
      // In this order, a huge emission does not swallow the messages.
      store(result + at, layout.pad(load(emissions + at), at) - finite(top) + load(incoming + at));
    }
    return top;
  }

  template <class Size>
  static FCL_INLINE bool is_lost(const T* sums, T least, Size size) {
    V lowest = load(sums);
    for (Index at = kLanes; at < size; at += kLanes) lowest = min(lowest, load(sums + at));
    return __builtin_expect(any(lowest < least), false);
  }

  // The weights that the upward pass found for a linked edge. They may be in `spare`.
  template <class Size>
  FCL_INLINE const T* weights_of(const Edge& edge, const Messages<const T>& messages, Size size) {
    const bool lost = is_lost(messages.sums + edge.place, messages.least, size);
    return lost ? find_weights_again(edge, messages) : messages.weights + edge.place;
  }

  // Valid until the next call, and only where the plane still holds `incoming`.
  ExactEdge<Layout> exact(const Edge& edge, const T* plane, bool clamp) const {
    return {scores.transitions + table_of(edge),
            layout.copy(scores.emissions, clamp, edge, exact_emissions_), incoming_of(edge, plane),
            structure.label_count, edge.linked};
  }

  template <class Size>
  static FCL_INLINE V sum_of(const T* row, Size size) {
    V sum = load(row);
    for (Index at = kLanes; at < size; at += kLanes) sum += load(row + at);
    return Layout::across_labels(sum, kSum);
  }

  static FCL_INLINE V finite(V top) { return max(top, broadcast(-kLargestFinite<T>)); }

  const Structure structure;
  const Scores<const T> scores;
  Layout layout;
  Table<T> table;
  const Index row_size, stride, capacity;
  Edge* const edges;
  T* const products;     // Up to two rows per edge.
  T* const spare;        // A row.
  const T* const zeros;  // A row.

 private:
  // Enough edges to hide latencies and fill the products' tiles, and few enough that their rows,
  // and their tables if they have several, stay in the first cache.
  static Index batch_capacity(const Call<T>& call) {
    const Structure& structure = call.structure;
    const Plan& plan = call.plan;
    Index edges = min<Index>(kSamples == 1 ? 32 : 16, plan.block_rows * structure.nodes);
    if (structure.tables != Tables::kShared) {
      const bool by_step = structure.tables == Tables::kPerEdge && !structure.own_trees;
      const Index tables = 1 + 1024 / (structure.label_count * structure.label_count);
      edges = min(edges, tables * (by_step ? plan.block_rows : 1));
    }
    return edges;
  }

  // The hardware follows the planes, but not the jumps in the caller's arrays.
  FCL_INLINE void prefetch_edge(const Edge& edge, bool starts_step) const {
    constexpr Index kRestOfLine = 64 / sizeof(T) - 1, kMost = 1024 / sizeof(T);
    if constexpr (kSamples == 1) prefetch(layout.locate(edge), table.size + kRestOfLine);
    if (structure.tables == Tables::kShared) return;
    if (starts_step || structure.tables == Tables::kPerSample) {
      prefetch(scores.transitions + table_of(edge),
               min(table.size * table.size + kRestOfLine, kMost));
    }
  }

  FCL_OUTLINE const T* find_weights_again(const Edge& edge, const Messages<const T>& messages) {
    const ExactEdge<Layout> rows = exact(edge, messages.weights, messages.clamp);
    find_beliefs(rows.emissions, rows.incoming, spare, row_size);
    exponentiate(spare, 1, row_size, stride);
    return spare;
  }

  T* const exact_emissions_;  // A row.
};

// The members of a dependent base have to be named to be found.
#define FCL_USING_PASS(...)                                                                      \
  using Base = __VA_ARGS__;                                                                      \
  friend Base;                                                                                   \
  using T = typename Layout::Scalar;                                                             \
  using V = Vector<T>;                                                                           \
  using Base::capacity, Base::edges, Base::kLanes, Base::kSamples, Base::layout, Base::products, \
      Base::row_size, Base::scores, Base::spare, Base::stride, Base::structure, Base::table,     \
      Base::zeros

}  // namespace fcl::FCL_TARGET::crf
