// One edge in extended range, a term at a time: for sparse tables, and for sums that underflow.
#pragma once

#include "crf/tables/table.h"

namespace fcl::FCL_TARGET::crf {

// The planes that the sum-product pass leaves. A node's rows in the first two collect its
// children's messages, as mantissas and exponents. After its visit they are in one of two forms:
// - Plain: its weights, and their product with the table. Each sum is either exactly 0, or large
//   enough to be precise.
// - Extended: its belief's mantissas, negated to mark the form, and exponents, whose largest is 0.
//   Unless the table is sparse, `safe_sums` has those of the plain sums that are large enough, and
//   0 for the others.
template <class T>
struct Messages {
  T *weights, *sums;
  T* safe_sums = nullptr;  // Only the pass that finds the marginals reads it.

  FCL_INLINE Messages<const T> view() const { return {weights, sums, safe_sums}; }

  FCL_INLINE ExtendedRow<T> extended(Index place) const { return {weights + place, sums + place}; }
  FCL_INLINE bool is_extended(Index place) const {
    return __builtin_expect(weights[place] < 0, false);
  }
};

template <class Layout>
class ExtendedEdge {
  using T = typename Layout::Scalar;
  using V = Vector<T>;
  using Pairs = AllowedPairs<Layout, SumProduct>;
  static constexpr int kLanes = kLanesOf<T>;

 public:
  explicit ExtendedEdge(const Call<T>& call)
      : belief{allocate_row(call), allocate_row(call)},
        operands{allocate_row(call), allocate_row(call)},
        row_size_(call.plan.row_size),
        label_count_(T(call.structure.label_count)),
        ratios_(allocate_row(call)),
        tops_(allocate_row(call)) {}

  FCL_INLINE void read_belief(const Messages<const T>& messages, const Edge& edge) const {
    for (Index at = 0; at < row_size_; at += kLanes) {
      const Extended<V> saved = messages.extended(edge.place).at(at);
      belief.set(at, {-saved.mantissa, saved.exponent});
    }
  }

  FCL_INLINE V weight(Index at) const {
    return load(belief.mantissas + at) * power_of_two(load(belief.exponents + at));
  }

  // Fills a row from value(offset), with zeros in its padding and for the samples without an edge.
  template <class Value>
  FCL_INLINE void fill(T* row, const Edge& edge, const Value& value) const {
    for (Index at = 0; at < row_size_; at += kLanes) {
      store(row + at,
            Layout::labels(at) < label_count_ ? Layout::select(edge.linked, value(at), V{}) : V{});
    }
  }

  // The message to one vector of the parent's labels. Its mantissa is not normalised, and is 0 if
  // nothing is allowed.
  FCL_INLINE Extended<V> message(const Pairs& by_parent, Index at) const {
    const Range terms = by_parent.terms_of(at);
    const V top = reduce(terms, broadcast(-kInfinity<T>), kLargest,
                         [&](Index term) FCL_LAMBDA { return exponent_of(by_parent, term); });
    const V sum = reduce(terms, V{}, kSum,
                         [&](Index term) FCL_LAMBDA { return weight_of(by_parent, term, top); });
    return {sum, top};
  }

  // A term of a message whose exponent is `top`.
  FCL_INLINE V weight_of(const Pairs& by_parent, Index term, V top) const {
    return by_parent.mantissa(term) * load(belief.mantissas + by_parent.offset(term)) *
           power_of_two(exponent_of(by_parent, term) - top);
  }

  // Prepares `for_each_parent`. The parent's labels whose factor(offset) is 0 cost next to nothing,
  // and with confident scores those are most. Returns false if they are all.
  template <class Factor>
  FCL_INLINE bool weigh_parent(Table<Layout, SumProduct>& table, const Edge& edge,
                               const Factor& factor) {
    fill(ratios_, edge, factor);
    wanted_ = {row_size_, 0};
    for (Index at = 0; at < row_size_; at += kLanes) {
      const V numerator = load(ratios_ + at);
      if (!any(numerator != 0)) {
        store(tops_ + at, broadcast(kInfinity<T>));
        continue;
      }
      wanted_ = {min(wanted_.begin, at), at + kLanes};
      const Extended<V> found = message(table.by_parent(), at);
      store(ratios_ + at, found.mantissa > 0 ? numerator / found.mantissa : V{});
      store(tops_ + at, found.exponent);
    }
    return wanted_.size() > 0;
  }

  // For one vector of the child's labels, sums body(term, the parent's offset, value), where the
  // value is P(child's label | parent's label) times the parent's factor.
  template <class Body>
  FCL_INLINE V for_each_parent(const Pairs& by_child, Index at, const Body& body) const {
    const Extended<V> own = belief.at(at);
    const T *ratios = ratios_, *tops = tops_;
    return reduce(by_child.terms_of(at, wanted_), V{}, kSum, [&](Index term) FCL_LAMBDA {
      const Index above = by_child.offset(term);
      const V scale = power_of_two(by_child.exponent(term) + own.exponent - load(tops + above));
      return body(term, above,
                  by_child.mantissa(term) * own.mantissa * load(ratios + above) * scale);
    });
  }

  // All rows have margins.
  const ExtendedRow<T> belief;
  T* const operands[2];  // For the passes' own use.

 private:
  static T* allocate_row(const Call<T>& call) {
    return allocate_with_margins<T>(call.workspace, call.plan.row_size);
  }

  FCL_INLINE V exponent_of(const Pairs& by_parent, Index term) const {
    return by_parent.exponent(term) + load(belief.exponents + by_parent.offset(term));
  }

  const Index row_size_;
  const T label_count_;
  T *const ratios_, *const tops_;  // By the parent's label.
  Range wanted_{};                 // The offsets at which the ratios are not all 0.
};

}  // namespace fcl::FCL_TARGET::crf
