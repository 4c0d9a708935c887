// What the passes have in common: a walk over a block that hands them its edges in batches.
#pragma once

#include "crf/tables/cache.h"

namespace fcl::FCL_TARGET::crf {

// What an upward pass adds up for each sample of a block, in double precision. Exponents are
// integers, and are kept apart so that their sum is exact.
template <class Layout>
class Totals {
  using V = Vector<typename Layout::Scalar>;

 public:
  explicit Totals(const Call<typename Layout::Scalar>& call)
      : size_(call.plan.block_rows * Layout::kSamples),
        scores_(allocate<double>(call.workspace, 2 * size_)),
        exponents_(scores_ + size_) {}

  void begin_block(const Block& block) {
    first_row_ = block.rows.begin;
    clear(scores_, 2 * size_);
  }

  FCL_INLINE void add(Index row, Samples samples, V scores) const {
    add_to(scores_, row, samples, scores);
  }
  FCL_INLINE void add_exponents(Index row, Samples samples, V exponents) const {
    add_to(exponents_, row, samples, exponents);
  }

  double of(Index sample_in_block) const {
    return add_exponent(scores_[sample_in_block], exponents_[sample_in_block]);
  }

 private:
  FCL_INLINE void add_to(double* totals, Index row, Samples samples, V values) const {
    Layout::add_to_totals(totals + (row - first_row_) * Layout::kSamples,
                          Layout::select(samples, values, V{}));
  }

  const Index size_;
  double *const scores_, *const exponents_;
  Index first_row_ = 0;
};

FCL_INLINE void add_to_count(Index& shared, Index& own) {
  if (own) __atomic_fetch_add(&shared, std::exchange(own, 0), __ATOMIC_RELAXED);
}

template <class Layout, Direction Way, class Semiring = SumProduct>
class alignas(64) Pass {  // Jobs lie side by side, and must not share a cache line.
 public:
  static constexpr Direction kDirection = Way;

 protected:
  using T = typename Layout::Scalar;
  using V = Vector<T>;
  static constexpr int kLanes = kLanesOf<T>, kSamples = Layout::kSamples;

  explicit Pass(const Call<T>& call, bool has_surprisals = false)
      : structure(call.structure),
        scores(call.scores),
        route(call.route),
        layout(call, Way == Direction::kUp),
        tables(call, Way, has_surprisals),
        row_size(call.plan.row_size),
        stride(spaced<T>(row_size)),
        capacity(batch_capacity(call)),
        edges(allocate<Edge>(call.workspace, capacity)),
        products(allocate_rows(call, 2 * capacity)),
        spare(allocate_rows(call, 1)),
        zeros(allocate_zeros<T>(call.workspace, row_size)),
        interrupts_(call.interrupts),
        batches_per_poll_(1 +
                          kStepsPerPoll / (capacity * row_size * (structure.label_count + 64))) {}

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
    if (interrupts_.pending()) return;  // An earlier pass has left its planes unfinished.
    Cursor<Way> cursor(block, row_size);
    Index count = 0, wave = 0, until_poll = batches_per_poll_;
    for (; !cursor.is_done(); cursor.advance()) {
      if (count == capacity || (cursor.step().wave != wave && count)) {
        send(std::exchange(count, 0));
        if (--until_poll == 0) {
          if (interrupts_.pending()) return;
          until_poll = batches_per_poll_;
        }
      }
      wave = cursor.step().wave;
      if (cursor.starts_step()) pass.begin_step(cursor.step());
      Edge& edge = edges[count] = cursor.edge();
      edge.table = table_index(structure, edge.row, edge.node);
      prefetch_edge(edge, cursor.starts_step());
      edge.present = layout.present(edge.row, edge.node);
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

  // The edges of a batch, from `first` on, that share its table.
  FCL_INLINE Range run_from(Index first, Index count) const {
    Index end = structure.tables == Tables::kShared ? count : first + 1;
    while (end < count && edges[end].table == edges[first].table) ++end;
    return {first, end};
  }

  // Calls body(table, run) on each such run.
  template <class Body>
  FCL_INLINE void for_each_table(Index count, const Body& body) {
    for (Range run{}; run.end < count;) {
      run = run_from(run.end, count);
      body(tables.get(layout, edges[run.begin].table), run);
    }
  }

  // Without a branch, which the shape of a tree would keep from being predicted.
  template <class Value>
  static FCL_INLINE Value* choose(bool condition, Value* chosen, Value* other) {
    const std::uintptr_t first = address_of(chosen), second = address_of(other);
    return reinterpret_cast<Value*>(second ^ ((first ^ second) & -std::uintptr_t(condition)));
  }
  static FCL_INLINE ExtendedRow<const T> choose(bool condition, ExtendedRow<T> chosen,
                                                ExtendedRow<T> other) {
    return {choose(condition, chosen.mantissas, other.mantissas),
            choose(condition, chosen.exponents, other.exponents)};
  }

  // Such a row has had no message, and so has nothing in its plane. A root has had the start
  // scores.
  static FCL_INLINE bool is_plain_leaf(const Edge& edge) {
    return (edge.step->wave == 0) & (edge.linked == edge.present);
  }

  template <class Size>
  static FCL_INLINE V sum_of(const T* row, Size size) {
    return Layout::across_labels(
        sum_in_row<T>(size, [row](Index at) FCL_LAMBDA { return load(row + at); }), kSum);
  }

  const Structure structure;
  const Scores<const T> scores;
  Route& route;
  Layout layout;
  const TableCache<Layout, Semiring> tables;
  const Index row_size, stride, capacity;
  Edge* const edges;
  T* const products;     // Up to two rows per edge.
  T* const spare;        // A row.
  const T* const zeros;  // A row.

 private:
  // About a millisecond's worth of scalar multiply-adds.
  static constexpr Index kStepsPerPoll = 1 << 25;

  // Enough edges to hide latencies and fill the products' tiles, and few enough that their rows,
  // and 1024 scores of tables that are each used once, stay in the first cache.
  static Index batch_capacity(const Call<T>& call) {
    const Structure& structure = call.structure;
    const Plan& plan = call.plan;
    Index edges = min<Index>(kSamples == 1 ? 32 : 16, plan.block_rows * structure.nodes);
    if (structure.tables != Tables::kShared && !plan.keeps_tables) {
      const Index tables = 1 + 1024 / table_size(structure);
      edges = min(edges, tables * (has_table_per_step(structure) ? plan.block_rows : 1));
    }
    return edges;
  }

  // The hardware follows the planes, but not the jumps in the caller's arrays.
  FCL_INLINE void prefetch_edge(const Edge& edge, bool starts_step) const {
    constexpr Index kRestOfLine = 64 / sizeof(T) - 1, kMost = 1024 / sizeof(T);
    if constexpr (kSamples == 1) layout.prefetch_row(edge);
    if (structure.tables == Tables::kShared || tables.count > 1) return;
    if (starts_step || structure.tables == Tables::kPerSample) {
      const Index size = table_size(structure);
      prefetch(scores.transitions + edge.table * size, min(size + kRestOfLine, kMost));
    }
  }

  Interrupts& interrupts_;
  const Index batches_per_poll_;
};

// The members of a dependent base have to be named to be found.
#define FCL_USING_PASS(...)                                                                      \
  using Base = __VA_ARGS__;                                                                      \
  friend Base;                                                                                   \
  using T = typename Layout::Scalar;                                                             \
  using V = Vector<T>;                                                                           \
  using Base::capacity, Base::edges, Base::kLanes, Base::kSamples, Base::layout, Base::products, \
      Base::row_size, Base::scores, Base::spare, Base::stride, Base::structure, Base::zeros

}  // namespace fcl::FCL_TARGET::crf
