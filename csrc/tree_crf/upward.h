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
        shifts_(allocate<T>(call.workspace, 4 * row_size())),
        own_shifts_(shifts_ + row_size()),
        logs_(own_shifts_ + row_size()),
        start_(logs_ + row_size()) {}

  void run(const Block& block) {
    layout.begin_block(block);
    for (const Step* step = block.begin; step != block.end; ++step) {
      if (step->starts_wave) flush();
      const auto [first, end] = rows_of(structure, block, *step);
      if (step->leaf) clear_incoming(first, end, step->node);
      if (step->first_child) clear_incoming(first, end, step->parent);
      for (Index row = first; row < end; ++row) visit(this->edge_of(*step, row));
    }
    flush();
  }

 private:
  FCL_INLINE void clear_incoming(Index first_row, Index end_row, Index node) {
    clear(messages_.incoming + place(first_row, node), (end_row - first_row) * row_size());
  }

  FCL_INLINE void add_to_totals(Index row, Samples samples, V values) {
    Layout::add_to_totals(totals_ + row * kSamples, Layout::select(samples, values, V{}));
  }

  FCL_INLINE void visit(const Edge& edge) {
    T* incoming = messages_.incoming + place(edge.row, edge.node);
    if (!edge.present) {
      for (Index at = 0; !Semiring::kSums && at < row_size(); at += kLanes) {
        store(incoming + at, broadcast(-kInfinity<T>));
      }
      return;
    }
    const Samples roots = edge.present & ~edge.linked;
    if (roots && scores.start) add_start(edge, roots);
    if (edge.linked) {
      const T* wanted = this->table_of(edge.row, edge.node);
      if (wanted != table.scores) change_table(wanted);
      if (count == capacity) flush();
    }
    T* row = weights + count * stride;
    const V top =
        this->template weigh<Semiring>(layout.emissions(edge.row, edge.node), incoming, row);
    add_to_totals(edge.row, edge.present, top);  // Of maxima, it only tells if the best is finite.
    if constexpr (Semiring::kSums) {
      if (roots) finish_roots(edge.row, roots, row);
    } else {
      for (Index at = 0; at < row_size(); at += kLanes) {
        store(incoming + at,
              Layout::select(edge.present, load(row + at), broadcast(-kInfinity<T>)));
      }
    }
    if (edge.linked) {
      store(tops_ + count * kLanes, top);
      edges[count++] = edge;
    }
  }

  void change_table(const T* wanted) {
    flush();
    table.template prepare<Semiring>(wanted);
    layout.spread(table.shifts, shifts_);
  }

  // The start scores reach a root as one more message.
  void add_start(const Edge& edge, Samples roots) {
    const Index offset = structure.start_per_node ? edge.node * structure.label_count : 0;
    layout.spread(scores.start + offset, start_);
    clear(logs_, row_size());
    receive(edge.row, edge.node, roots, logs_, start_);
  }

  void finish_roots(Index row, Samples roots, const T* root_weights) {
    V sum{};
    for (Index at = 0; at < row_size(); at += kLanes) sum += load(root_weights + at);
    sum = Layout::across_labels(sum, kSum);
    add_to_totals(row, roots, logarithm(max(sum, broadcast(kLeastSum<T>))));
  }

  // Adds the message `logs + shifts` to a node. Moving the largest entry to the total keeps the
  // labels that matter near zero, and so precise, however many children the node has.
  FCL_INLINE void receive(Index row, Index node, Samples samples, T* logs, const T* shifts) {
    T* incoming = messages_.incoming + place(row, node);
    V top = broadcast(-kInfinity<T>);
    for (Index at = 0; at < row_size(); at += kLanes) {
      const V unshifted = load(incoming + at) + load(logs + at);
      store(logs + at, unshifted);
      top = max(top, min(unshifted + load(shifts + at), broadcast(kInfinity<T>)));
    }
    top = Layout::across_labels(top, kLargest);
    add_to_totals(row, samples, top);
    top = Base::finite(top);
    for (Index at = 0; at < row_size(); at += kLanes) {
      const V updated = load(logs + at) + (load(shifts + at) - top);
      store(incoming + at, Layout::select(samples, updated, load(incoming + at)));
    }
  }

  void flush() {
    if (count == 0) return;
    layout.template send_up<Semiring>(table, weights, products, count, stride);
    for (Index index = 0; index < count; ++index) {
      const Edge& edge = edges[index];
      T* sums = products + index * stride;
      if constexpr (Semiring::kSums) {
        T* saved = messages_.sums ? messages_.sums + place(edge.row, edge.node) : sums;
        MaskOf<V> lost{};
        for (Index at = 0; at < row_size(); at += kLanes) {
          const V sum = load(sums + at);
          store(saved + at, sum);
          store(logs_ + at, logarithm(max(sum, broadcast(kLeastSum<T>))));
          lost |= (sum < kLeastSum<T>)&(load(shifts_ + at) > -kInfinity<T>);
        }
        const T* shifts = any(lost) ? redo_in_log_space(index) : shifts_;
        receive(edge.row, edge.parent, edge.linked, logs_, shifts);
      } else {
        receive(edge.row, edge.parent, edge.linked, sums, shifts_);
      }
    }
    count = 0;
  }

  // Replaces the entries of a message that underflowed. Each is split between the shifts, which
  // it returns, and the logs, so that the gaps between them survive however low they all are.
  __attribute__((noinline)) const T* redo_in_log_space(Index index) {
    const Edge& edge = edges[index];
    const Index size = structure.label_count;
    const T* emissions = layout.emissions(edge.row, edge.node);
    const T* incoming = messages_.incoming + place(edge.row, edge.node);
    __builtin_memcpy(own_shifts_, shifts_, row_size() * sizeof(T));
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
        own_shifts_[at] = T(message);
        logs_[at] = __builtin_isfinite(own_shifts_[at]) ? T(message - own_shifts_[at]) : 0;
      }
    }
    return own_shifts_;
  }

  const Messages<T> messages_;
  double* const totals_;
  T* const tops_;                                                     // A vector per edge.
  T *const shifts_, *const own_shifts_, *const logs_, *const start_;  // A row each.
};

}  // namespace fcl::FCL_TARGET::crf
