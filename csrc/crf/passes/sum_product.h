// The sum-product pass from the leaves to the roots (for a chain, the backward algorithm).
//
// A node's belief is divided by a power of two, which goes to the sample's total, and so becomes a
// row of plain weights. Their product with the table gives the message to the parent. An edge thus
// costs one small matrix product, and one exponential per label.
#pragma once

#include "crf/passes/belief.h"
#include "crf/passes/extended_edge.h"
#include "crf/passes/pass.h"

namespace fcl::FCL_TARGET::crf {

template <class Layout>
class SumProductPass : public Pass<Layout, Direction::kUp> {
  FCL_USING_PASS(Pass<Layout, Direction::kUp>);
  using SumTable = Table<Layout, SumProduct>;
  using Row = ExtendedRow<const T>;

 public:
  // Sums below 2^least_exponent are redone. Unless `keeps_messages`, the planes are only scratch.
  SumProductPass(const Call<T>& call, T least_exponent, bool keeps_messages)
      : Base(call),
        totals(call),
        least_exponent_(least_exponent),
        least_sum_(power_of_two(broadcast(least_exponent))[0]),
        keeps_messages_(keeps_messages),
        beliefs_(allocate<Belief<Layout>>(call.workspace, capacity)),
        rewritten_(this->allocate_rows(call, 2 * capacity + 2)),
        weights_(this->allocate_rows(call, capacity)),
        redone_(allocate_extended<T>(call.workspace, row_size)),
        ones_(call, layout, nullptr),
        start_(call, layout, nullptr),
        end_(call, layout, scores.end),
        extended_(call) {}

  FCL_OUTLINE void run(const Block& block, const Messages<T>& messages) {
    messages_ = messages;
    layout.begin_block(block);
    layout.read_from(block, scores.emissions);
    this->walk(block, *this);
    add_to_count(this->route.sparse_edges, sparse_edges_);
    add_to_count(this->route.redone_edges, redone_edges_);
  }

  Totals<Layout> totals;  // The log-partitions.

 private:
  // `slot` picks two rows of scratch.
  template <class Size>
  FCL_INLINE void find_belief(const Edge& edge, Samples samples, Index slot, Size size,
                              Belief<Layout>& result) const {
    T* scratch = rewritten_ + 2 * slot * stride;
    Belief<Layout> belief{
        layout.read(edge, scratch),
        this->choose(this->is_plain_leaf(edge), end_.row, messages_.extended(edge.place)), V{}};
    belief.find_top(layout, size, scratch, stride, this->route,
                    [&](V scores, V exponents) FCL_LAMBDA {
                      totals.add(edge.row, samples, scores);
                      totals.add_exponents(edge.row, samples, exponents);
                    });
    totals.add_exponents(edge.row, samples, belief.top);
    result = belief;
  }

  // A chain's last present node gets the end scores in place of its absent child's message. In a
  // tree there are none, and that message is all ones.
  FCL_OUTLINE void visit_unlinked(const Edge& edge) {
    const auto give_end = [&](Index place) {
      for (Index at = 0; at < row_size; at += kLanes)
        messages_.extended(place).set(at, end_.row.at(at));
    };
    if (edge.step->parent >= 0 && edge.step->first_child && !edge.linked) give_end(edge.above);
    const Samples roots = edge.present & ~edge.linked;
    if (!roots) return;
    if (edge.step->wave == 0) give_end(edge.place);
    if (scores.start) {
      start_.set(layout, start_of(structure, scores.start, edge.node));
      const ExtendedRow<T> own = messages_.extended(edge.place);
      multiply_into(own, roots, own.view(), own.view(), row_size,
                    [&](Index at) FCL_LAMBDA { return start_.row.at(at); });
    }
    totals.add(edge.row, roots, broadcast(start_.offset));
    totals.add(edge.row, roots, broadcast(end_.offset));
    Belief<Layout> belief;
    find_belief(edge, roots, capacity, row_size, belief);
    T* weights = edge.linked ? spare : messages_.weights + edge.place;
    belief.find_weights(layout, row_size, weights);
    totals.add(edge.row, roots, logarithm(this->sum_of(weights, row_size)));
  }

  // result = before * message(offset) in the lanes of `samples`, and `otherwise` in the others.
  template <class Size, class Message>
  static FCL_INLINE void multiply_into(ExtendedRow<T> result, Samples samples, Row before,
                                       Row otherwise, Size size, const Message& message) {
    const auto product = [&](Index at) FCL_LAMBDA {
      const Extended<V> old = before.at(at), factor = message(at);
      const Extended<V> parts = split(old.mantissa * factor.mantissa);
      return Extended<V>{parts.mantissa, old.exponent + factor.exponent + parts.exponent};
    };
    if (Layout::is_whole(samples)) {
      for (Index at = 0; at < size; at += kLanes) result.set(at, product(at));
      return;
    }
    for (Index at = 0; at < size; at += kLanes) {
      const Extended<V> chosen = product(at), other = otherwise.at(at);
      result.set(at, {Layout::select(samples, chosen.mantissa, other.mantissa),
                      Layout::select(samples, chosen.exponent, other.exponent)});
    }
  }

  template <class Size, class Message>
  FCL_INLINE void receive(const Edge& edge, Size size, const Message& message) const {
    const ExtendedRow<T> above = messages_.extended(edge.above);
    const bool is_first = edge.step->first_child;
    multiply_into(above, edge.linked, this->choose(is_first, ones_.row, above),
                  (is_first ? end_.row : above).view(), size, message);
    if (__builtin_expect(edge.step->recentres, false)) recentre(edge, above.exponents);
  }

  FCL_OUTLINE void recentre(const Edge& edge, T* exponents) const {
    V top = largest_in_row<T>(row_size, [=](Index at) { return load(exponents + at); });
    top = Layout::across_labels(top, kLargest);
    top = Layout::select(edge.linked, magnitude(top) < kInfinity<T> ? top : V{}, V{});
    for (Index at = 0; at < row_size; at += kLanes)
      store(exponents + at, load(exponents + at) - top);
    totals.add_exponents(edge.row, edge.linked, top);
  }

  template <class Size>
  FCL_OUTLINE void send(Index count, Size size) {
    for (Index index = 0; index < count; ++index) {
      find_belief(edges[index], edges[index].linked, index, size, beliefs_[index]);
    }
    this->for_each_table(count, [&](SumTable& table, Range run) FCL_LAMBDA {
      for (Index index = run.begin; table.offset != 0 && index < run.end; ++index) {
        totals.add(edges[index].row, edges[index].linked, broadcast(table.offset));
        report_if_huge(broadcast(table.offset), this->route);
      }
      if (table.is_sparse) return send_sparse(table, run);
      for (Index index = run.begin; index < run.end; ++index) {
        beliefs_[index].find_weights(layout, size, weights_ + index * stride);
      }
      multiply(table, run);
      for (Index index = run.begin; index < run.end; ++index) send_sums(table, index, size);
    });
  }

  FCL_OUTLINE void multiply(const SumTable& table, Range run) const {
    const Index at = run.begin * stride;
    layout.template send_up<SumProduct>(table.weights, weights_ + at, products + at, run.size(),
                                        stride);
  }

  template <class Size>
  FCL_INLINE void send_sums(SumTable& table, Index index, Size size) {
    const Edge& edge = edges[index];
    const T* sums = products + index * stride;
    const V lowest =
        smallest_in_row<T>(size, [sums](Index at) FCL_LAMBDA { return load(sums + at); });
    if (__builtin_expect(any(lowest < least_sum_), false)) return send_low_sums(table, index);
    keep_plain(index, size);
    receive(edge, size, [sums, factors = table.factors](Index at) FCL_LAMBDA {
      return Extended<V>{load(sums + at) * load(factors.mantissas + at),
                         load(factors.exponents + at)};
    });
  }

  template <class Size>
  FCL_INLINE void keep_plain(Index index, Size size) const {
    if (!keeps_messages_) return;
    copy_row(messages_.weights + edges[index].place, weights_ + index * stride, size);
    copy_row(messages_.sums + edges[index].place, products + index * stride, size);
  }

  FCL_INLINE void keep_extended(const Edge& edge) const {
    const ExtendedRow<T> own = messages_.extended(edge.place), belief = extended_.belief;
    for (Index at = 0; keeps_messages_ && at < row_size; at += kLanes) {
      own.set(at, {-load(belief.mantissas + at), load(belief.exponents + at)});
    }
  }

  FCL_INLINE void extend_belief(Index index) const {
    const V shift = finite(beliefs_[index].top);
    beliefs_[index].for_each(layout, row_size,
                             [&, row = extended_.belief](Index at, Extended<V> belief) FCL_LAMBDA {
                               row.set(at, {belief.mantissa, belief.exponent - shift});
                             });
  }

  FCL_OUTLINE void send_sparse(SumTable& table, Range run) {
    const auto& pairs = table.by_parent();
    for (Index index = run.begin; index < run.end; ++index) {
      extend_belief(index);
      keep_extended(edges[index]);
      receive(edges[index], row_size,
              [&](Index at) FCL_LAMBDA { return extended_.message(pairs, at); });
    }
    sparse_edges_ += run.size();
  }

  // If no allowed pair's weight can be low, the low sums are true zeros, as constraints make them.
  // Otherwise their vectors are redone.
  FCL_OUTLINE void send_low_sums(SumTable& table, Index index) {
    extend_belief(index);
    const V lowest = smallest_in_row<T>(row_size, [&](Index at) FCL_LAMBDA {
      const V exponent = load(extended_.belief.exponents + at);
      return exponent > -kInfinity<T> ? exponent : V{};
    });
    const auto& whole = table.extended();
    const bool may_underflow = any(lowest - whole.range() - 1 < least_exponent_);
    const auto find_messages = [&](Index first, auto count) FCL_LAMBDA {
      constexpr int vectors = decltype(count){};
      MaskOf<V> is_low{};
      unroll<vectors>([&](auto i) FCL_LAMBDA {
        const Index at = first + i * kLanes;
        const V sum = load(products + index * stride + at);
        const Extended<V> factor = table.factors.at(at);
        if (may_underflow && messages_.safe_sums)
          store(messages_.safe_sums + edges[index].place + at, sum < least_sum_ ? V{} : sum);
        redone_.set(at, {sum * factor.mantissa, sum > 0 ? factor.exponent : -kInfinity<T>});
        is_low |= sum < least_sum_;
      });
      if (may_underflow && any(is_low))
        whole.template send<vectors>(extended_.belief, first, redone_);
    };
    // Four vectors share a label's belief and whole cache lines of the table.
    Index first = 0;
    for (; first + 4 * kLanes <= row_size; first += 4 * kLanes) find_messages(first, Constant<4>{});
    for (; first < row_size; first += kLanes) find_messages(first, Constant<1>{});
    may_underflow ? keep_extended(edges[index]) : keep_plain(index, row_size);
    redone_edges_ += may_underflow;
    receive(edges[index], row_size, [&](Index at) FCL_LAMBDA { return redone_.at(at); });
  }

  const T least_exponent_, least_sum_;
  const bool keeps_messages_;
  Belief<Layout>* const beliefs_;  // One per edge.
  T* const rewritten_;             // Two rows per edge, and two for a root.
  T* const weights_;               // A row per edge.
  const ExtendedRow<T> redone_;
  BoundaryMessage<Layout> ones_, start_, end_;
  ExtendedEdge<Layout> extended_;
  Messages<T> messages_{};
  Index sparse_edges_ = 0, redone_edges_ = 0;
};

}  // namespace fcl::FCL_TARGET::crf
