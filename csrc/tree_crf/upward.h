// The pass from the leaves to the roots, for sums or maxima.
#pragma once

#include "tree_crf/pass.h"

namespace fcl::FCL_TARGET::crf {

template <class Layout, class Semiring>
class Upward : Pass<Layout> {
  using Base = Pass<Layout>;
  using Base::capacity, Base::count, Base::edges, Base::kLanes, Base::kSamples, Base::layout,
      Base::place, Base::products, Base::row_size, Base::scores, Base::stride, Base::structure,
      Base::table, Base::weights;
  using typename Base::Edge;
  using T = typename Layout::Scalar;
  using V = Vector<T>;

 public:
  // Adds to each sample's entry of `totals`. `messages.sums` may be null.
  Upward(const Call<T>& call, bool clamp, Messages<T> messages, double* totals)
      : Base(call, clamp, nullptr, true),
        messages_(messages),
        totals_(totals),
        tops_(allocate<T>(call.workspace, capacity * kLanes)),
        logs_(allocate<T>(call.workspace, capacity * stride)),
        shifts_(allocate<T>(call.workspace, row_size())),
        spare_(allocate<T>(call.workspace, row_size())) {}

  __attribute__((noinline)) void run(const Block& block) {
    layout.begin_block(block);
    for (const Step* step = block.begin; step != block.end; ++step) {
      if (step->starts_wave) flush();
      const Step* later = step + min<Index>(this->lookahead, block.end - step - 1);
      const auto [first, end] = rows_of(structure, block, *step);
      const Index to_later = rows_of(structure, block, *later).first - first;
      for (Index row = first; row < end; ++row) {
        prefetch_step(*later, row + to_later);
        visit(this->edge_of(step, row));
      }
    }
    flush();
  }

 private:
  FCL_INLINE T* incoming(Index row, Index node) const {
    return messages_.incoming + place(row, node);
  }

  FCL_INLINE void prefetch_step(const Step& step, Index row) const {
    layout.prefetch_node(row, step.node);
    T* own = messages_.sums ? messages_.sums : messages_.incoming;
    prefetch(own + place(row, step.node), row_size());
    prefetch(incoming(row, max<Index>(step.parent, 0)), row_size());
  }

  FCL_INLINE void add_to_totals(Index row, Samples samples, V values) {
    Layout::add_to_totals(totals_ + row * kSamples, Layout::select(samples, values, V{}));
  }

  FCL_INLINE void visit(const Edge& edge) {
    if (__builtin_expect(edge.linked != edge.present || !edge.linked, false)) {
      visit_unlinked(edge);
      if (!edge.linked) return;
    }
    if (this->table_of(edge) != table.scores || count == capacity) make_room(edge);
    T* row = weights + count * stride;
    store(tops_ + count * kLanes,
          this->template find_beliefs<Semiring>(edge, messages_.incoming, row));
    if constexpr (!Semiring::kSums) keep_beliefs(edge, row);
    edges[count++] = edge;
  }

  // For a row in which some samples are roots, or none has an edge.
  __attribute__((noinline)) void visit_unlinked(const Edge edge) {
    const Step& step = *edge.step;
    if (step.first_child && !edge.linked) clear(incoming(edge.row, step.parent), row_size());
    T* row = weights + capacity * stride;
    if (const Samples roots = edge.present & ~edge.linked) {
      T* own = incoming(edge.row, step.node);
      if (step.leaf) clear(own, row_size());
      if (scores.start) {  // The start scores reach a root as one more message.
        layout.spread(scores.start + (structure.start_per_node ? step.node * table.size : 0),
                      spare_);
        add_to_totals(edge.row, roots, receive(roots, own, own, this->zeros, spare_));
      }
      add_to_totals(edge.row, roots,
                    this->template find_beliefs<Semiring>(edge, messages_.incoming, row));
      if constexpr (Semiring::kSums) {
        exponentiate(row, 1, row_size(), stride);
        store(row, this->sum_of(row));
        take_logarithms(row, row, 1, kLanes, kLanes);
        add_to_totals(edge.row, roots, load(row));
      }
    }
    if (!Semiring::kSums && !edge.linked) keep_beliefs(edge, row);
  }

  FCL_INLINE void keep_beliefs(const Edge& edge, const T* beliefs) {
    T* kept = incoming(edge.row, edge.step->node);
    const V absent = broadcast(-kInfinity<T>);
    for (Index at = 0; at < row_size(); at += kLanes) {
      store(kept + at,
            edge.present ? Layout::select(edge.present, load(beliefs + at), absent) : absent);
    }
  }

  __attribute__((noinline)) void make_room(const Edge edge) {
    flush();
    if (this->template use_table<Semiring>(edge)) layout.spread(table.shifts, shifts_);
  }

  // Adds the message `logs + shifts` to a node. Moving the largest entry, which it returns, to the
  // total keeps the labels that matter near zero, and so precise, however many children there are.
  FCL_INLINE V receive(Samples samples, const T* before, T* after, const T* logs, const T* shifts) {
    V top = broadcast(-kInfinity<T>);
    for (Index at = 0; at < row_size(); at += kLanes) {
      top = max(top, nan_to_infinity(load(before + at) + load(logs + at) + load(shifts + at)));
    }
    top = Layout::across_labels(top, kLargest);
    for (Index at = 0; at < row_size(); at += kLanes) {
      const V updated =
          load(before + at) + load(logs + at) + (load(shifts + at) - Base::finite(top));
      store(after + at, Layout::select(samples, updated, load(before + at)));
    }
    return top;
  }

  __attribute__((noinline)) void flush() {
    if (count == 0) return;
    if constexpr (Semiring::kSums) exponentiate(weights, count, row_size(), stride);
    layout.template send_up<Semiring>(table, weights, products, count, stride);
    if constexpr (Semiring::kSums) take_logarithms(products, logs_, count, row_size(), stride);
    for (Index index = 0, end = count; index < end; ++index) {
      const auto [row, step, present, linked] = edges[index];
      const T *sums = products + index * stride, *shifts = shifts_;
      if constexpr (Semiring::kSums) {
        T* saved = messages_.sums ? messages_.sums + place(row, step->node) : spare_;
        MaskOf<V> lost{};
        for (Index at = 0; at < row_size(); at += kLanes) {
          lost |= (load(sums + at) < kLeastSum<T>)&(load(shifts + at) > -kInfinity<T>);
          store(saved + at, load(sums + at));
        }
        if (__builtin_expect(any(lost), false)) shifts = redo_in_log_space(index);
      }
      T* above = incoming(row, step->parent);
      const V top = receive(linked, this->unless_empty(step->first_child, above), above,
                            Semiring::kSums ? logs_ + index * stride : sums, shifts);
      // Of maxima, the total only has to tell if the best score is finite.
      if constexpr (Semiring::kSums) add_to_totals(row, linked, load(tops_ + index * kLanes));
      add_to_totals(row, linked, Semiring::kSums ? top : (top + load(tops_ + index * kLanes)));
    }
    count = 0;
  }

  // Replaces the entries of a message that underflowed. Each is split between the shifts, which
  // it returns, and the logs, so that the gaps between them survive however low they all are.
  __attribute__((noinline)) const T* redo_in_log_space(Index index) {
    const Edge& edge = edges[index];
    const Index size = structure.label_count;
    const T* emissions = layout.emissions(edge.row, edge.step->node);
    const T* incoming = this->incoming_of(edge, messages_.incoming);
    T* logs = logs_ + index * stride;
    __builtin_memcpy(spare_, shifts_, row_size() * sizeof(T));
    for (int lane = 0; lane < kSamples; ++lane) {
      const T top = tops_[index * kLanes + lane];
      if (!(edge.linked >> lane & 1) || !__builtin_isfinite(top)) continue;
      for (Index label = 0; label < size; ++label) {
        const Index at = Layout::offset(label, lane);
        if (!(products[index * stride + at] < kLeastSum<T>) || !__builtin_isfinite(shifts_[at])) {
          continue;
        }
        const typename Base::ExactSum sum{table.scores + label * size, emissions, incoming, lane};
        const double message = sum.log_sum(size) - top;
        spare_[at] = T(message);
        logs[at] = __builtin_isfinite(spare_[at]) ? T(message - spare_[at]) : 0;
      }
    }
    return spare_;
  }

  const Messages<T> messages_;
  double* const totals_;
  T* const tops_;                   // A vector per edge.
  T* const logs_;                   // A row per edge.
  T *const shifts_, *const spare_;  // A row each.
};

}  // namespace fcl::FCL_TARGET::crf
