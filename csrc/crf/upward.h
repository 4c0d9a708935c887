// The pass from the leaves to the roots, for sums or maxima.
#pragma once

#include "crf/pass.h"

namespace fcl::FCL_TARGET::crf {

template <class Layout, class Semiring>
class Upward : public Pass<Layout, Direction::kUp> {
  FCL_USING_PASS(Pass<Layout, Direction::kUp>);

 public:
  explicit Upward(const Call<T>& call)
      : Base(call),
        totals(allocate<double>(call.workspace, call.plan.block_rows * kSamples)),
        weights_(this->allocate_rows(call, capacity)),
        logs_(this->allocate_rows(call, capacity)),
        shifts_(this->allocate_rows(call, capacity)),
        start_(this->allocate_rows(call, 1)),
        tops_(allocate<T>(call.workspace, capacity * kLanes)),
        edge_shifts_(allocate<Shifts>(call.workspace, capacity)) {}

  FCL_OUTLINE void run(const Block& block, const Messages<T>& messages) {
    messages_ = messages;
    first_row_ = block.rows.begin;
    layout.begin_block(block);
    layout.read_from(block, scores.emissions, messages.clamp);
    this->walk(block, *this);
  }

  // `run` adds to the entry of each of the block's samples. Of maxima, the total only tells if the
  // best score is finite.
  double* const totals;

 private:
  // Adding a shift of this size to a message costs it at most three bits.
  static constexpr T kSmallShift = 8;

  struct Shifts {
    const T* row;
    bool are_small;
  };

  FCL_INLINE void add_to_totals(Index row, Samples samples, V values) const {
    Layout::add_to_totals(totals + (row - first_row_) * kSamples,
                          Layout::select(samples, values, V{}));
  }

  // Returns their top. Maxima leave that in the beliefs, and only tell lane by lane if it is +inf.
  template <class Size>
  FCL_INLINE V find_beliefs(const Edge& edge, T* result, Size size) const {
    const T *emissions = layout.read(edge, result),
            *incoming = this->incoming_of(edge, messages_.weights);
    if constexpr (Semiring::kSums) return Base::find_beliefs(emissions, incoming, result, size);
    return this->find_tops(emissions, incoming, size,
                           [=](Index at, V beliefs) FCL_LAMBDA { store(result + at, beliefs); });
  }

  // Puts a node's weights, or after maxima its beliefs, in place of its incoming messages.
  template <class Size>
  FCL_INLINE void keep(const Edge& edge, const T* weights, Size size) const {
    const V absent = broadcast(-kInfinity<T>);
    for (Index at = 0; at < size; at += kLanes) {
      const V values = load(weights + at);
      store(messages_.weights + edge.place + at,
            Semiring::kSums ? values : Layout::select(edge.present, values, absent));
    }
  }

  FCL_OUTLINE void visit_unlinked(const Edge& edge) {
    if (edge.step->parent >= 0 && edge.step->first_child && !edge.linked) {
      copy_row(messages_.weights + edge.above, zeros, row_size);
    }
    if (const Samples roots = edge.present & ~edge.linked) {
      add_start(edge, roots);
      add_to_totals(edge.row, roots,
                    Layout::across_labels(find_beliefs(edge, spare, row_size), kLargest));
      if constexpr (Semiring::kSums) {
        exponentiate(spare, 1, row_size, stride);
        V sum[] = {this->sum_of(spare, row_size)};
        logarithms(sum);
        add_to_totals(edge.row, roots, sum[0]);
      }
    } else if (!edge.linked) {
      for (Index at = 0; at < row_size; at += kLanes) store(spare + at, broadcast(-kInfinity<T>));
    }
    if (!edge.linked) keep(edge, spare, row_size);
  }

  // The start scores reach a root as one more message.
  FCL_INLINE void add_start(const Edge& edge, Samples roots) {
    T* own = messages_.weights + edge.place;
    if (edge.step->wave == 0) copy_row(own, zeros, row_size);
    if (!scores.start) return;
    const T* start = scores.start + (structure.start_per_node ? edge.step->node * table.size : 0);
    if (start != std::exchange(spread_start_, start)) {
      layout.spread(start, start + table.size, start_);
    }
    add_to_totals(edge.row, roots, receive(roots, own, own, zeros, start_, row_size));
  }

  // Adds the message `logs + shifts` to a node. Moving the largest entry, which it returns, to the
  // total keeps the labels that matter near zero, and so precise, however many children there are.
  template <class Size>
  static FCL_INLINE V receive(Samples samples, const T* before, T* after, const T* logs,
                              const T* shifts, Size size, V top = broadcast(-kInfinity<T>)) {
    for (Index at = 0; at < size; at += kLanes) {
      top = max(top, nan_to_infinity(load(before + at) + load(logs + at) + load(shifts + at)));
    }
    top = Layout::across_labels(top, kLargest);
    for (Index at = 0; at < size; at += kLanes) {
      const V updated =
          load(before + at) + load(logs + at) + (load(shifts + at) - Base::finite(top));
      store(after + at, Layout::select(samples, updated, load(before + at)));
    }
    return top;
  }

  template <class Size>
  FCL_OUTLINE void send(Index count, Size size) {
    for (Index index = 0; index < count; ++index) {
      store(tops_ + index * kLanes, find_beliefs(edges[index], weights_ + index * stride, size));
    }
    if constexpr (Semiring::kSums) exponentiate(weights_, count, size, stride);
    multiply_by_tables(count);
    if constexpr (Semiring::kSums) take_logarithms(products, logs_, count, size, stride);
    for (Index index = 0; index < count; ++index) {
      const Edge& edge = edges[index];
      T* above = messages_.weights + edge.above;
      const T* before = this->unless_empty(edge.step->first_child, above);
      Semiring::kSums ? send_sums(index, before, above, size)
                      : send_maxima(index, before, above, size);
    }
  }

  template <class Size>
  FCL_INLINE void send_maxima(Index index, const T* before, T* above, Size size) const {
    const Edge& edge = edges[index];
    keep(edge, weights_ + index * stride, size);
    const V own_top = load(tops_ + index * kLanes);
    const V top =
        receive(edge.linked, before, above, products + index * stride, edge_shifts_[index].row,
                size, own_top == kInfinity<T> ? own_top : -kInfinity<T>);
    add_to_totals(edge.row, edge.linked, top);
  }

  template <class Size>
  FCL_INLINE void send_sums(Index index, const T* before, T* above, Size size) {
    const Edge& edge = edges[index];
    const T *sums = products + index * stride, *logs = logs_ + index * stride;
    const bool lost = this->is_lost(sums, messages_.least, size);
    const Shifts shifts = lost ? Shifts{redo_in_log_space(index), false} : edge_shifts_[index];
    if (messages_.sums) {
      if (!lost) keep(edge, weights_ + index * stride, size);
      copy_row(messages_.sums + edge.place, sums, size);
    }
    add_to_totals(edge.row, edge.linked, load(tops_ + index * kLanes));
    if (__builtin_expect(!shifts.are_small || edge.step->recentres, false)) {
      return add_to_totals(edge.row, edge.linked,
                           receive(edge.linked, before, above, logs, shifts.row, size));
    }
    // A few small messages cannot carry a node far from zero.
    for (Index at = 0; at < size; at += kLanes) {
      const V updated = load(before + at) + (load(logs + at) + load(shifts.row + at));
      store(above + at, Layout::select(edge.linked, updated, load(before + at)));
    }
  }

  FCL_OUTLINE void multiply_by_tables(Index count) {
    this->template for_each_table<Semiring>(
        count, [] {},
        [&](Range run) FCL_LAMBDA {
          const Index at = run.begin * stride;
          layout.template send_up<Semiring>(table, weights_ + at, products + at, run.size(),
                                            stride);
          const Shifts shifts = keep_shifts(shifts_ + at);
          for (Index index = run.begin; index < run.end; ++index) edge_shifts_[index] = shifts;
        });
  }

  FCL_INLINE Shifts keep_shifts(T* row) const {
    layout.spread(table.shifts, table.shifts + table.padded, row);
    MaskOf<V> large{};
    for (Index at = 0; Semiring::kSums && at < row_size; at += kLanes) {
      const V shift = load(row + at);
      large |= (max(shift, -shift) > kSmallShift) & (shift > -kInfinity<T>);
    }
    return {row, !any(large)};
  }

  // Replaces the entries of a message that underflowed. Each is split between the shifts, which
  // it returns, and the logs, so that the gaps between them survive however low they all are.
  FCL_OUTLINE const T* redo_in_log_space(Index index) {
    const auto exact = this->exact(edges[index], messages_.weights, messages_.clamp);
    const T* sums = products + index * stride;
    T *logs = logs_ + index * stride, *shifts = spare;
    copy_row(shifts, edge_shifts_[index].row, row_size);
    exact.for_each_parent([&](Index parent, int lane, Index at) {
      const T top = tops_[index * kLanes + lane];
      if (sums[at] < kLeastSum<T> && __builtin_isfinite(top) && __builtin_isfinite(shifts[at])) {
        const double message = exact.log_sum(parent, lane) - top;
        shifts[at] = T(message);
        logs[at] = __builtin_isfinite(shifts[at]) ? T(message - shifts[at]) : 0;
      }
    });
    return shifts;
  }

  T *const weights_, *const logs_, *const shifts_;  // A row per edge each.
  T* const start_;                                  // A row.
  T* const tops_;                                   // A vector per edge.
  Shifts* const edge_shifts_;                       // The edges of a table share its row.
  const T* spread_start_ = nullptr;
  Messages<T> messages_{};
  Index first_row_ = 0;
};

}  // namespace fcl::FCL_TARGET::crf
