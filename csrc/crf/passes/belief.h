// A node's belief in each label: the exponential of its emission, times its children's messages.
#pragma once

#include "crf/math/extended.h"

namespace fcl::FCL_TARGET::crf {

template <class Layout>
struct Belief {
  using T = typename Layout::Scalar;
  using V = Vector<T>;
  static constexpr int kLanes = kLanesOf<T>;

  // Sets `top`. Where that would be huge, the belief is first rewritten into two rows of `scratch`,
  // which lie `stride` apart, and take_out(scores, exponents) gets what has been taken out of
  // it. The first of those rows may be `emissions` itself.
  template <class Size, class TakeOut>
  FCL_INLINE void find_top(const Layout& layout, Size size, T* scratch, Index stride, Route& route,
                           const TakeOut& take_out) {
    top = largest_exponent(layout, size);
    if (__builtin_expect(!any(magnitude(top) > kLargestExponent<T>), true)) return;
    V offsets[2];
    shift_best_to_zero(layout, emissions, incoming.exponents, size, scratch, stride, offsets);
    take_out(offsets[0], offsets[1]);
    report_if_huge(offsets[0], route);
    emissions = scratch;
    incoming.exponents = scratch + stride;
    top = largest_exponent(layout, size);
  }

  // Calls take(offset, belief) on each vector of the row.
  template <class Size, class Take>
  FCL_INLINE void for_each(const Layout& layout, Size size, const Take& take) const {
    const T* const scores = emissions;
    const ExtendedRow<const T> messages = incoming;
    exponentiate_extended<T>(
        size, [&](Index at) FCL_LAMBDA { return layout.pad(load(scores + at), at); },
        [&](Index at, Extended<V> own) FCL_LAMBDA {
          const Extended<V> heard = messages.at(at);
          take(at, Extended<V>{own.mantissa * heard.mantissa, own.exponent + heard.exponent});
        });
  }

  // The plain weights, belief / 2^top. The largest is between 0.6 and 3.3, unless all are 0.
  template <class Size>
  FCL_INLINE void find_weights(const Layout& layout, Size size, T* weights) const {
    for_each(layout, size, [weights, shift = finite(top)](Index at, Extended<V> belief) FCL_LAMBDA {
      store(weights + at, belief.mantissa * power_of_two(belief.exponent - shift));
    });
  }

  const T* emissions;
  ExtendedRow<const T> incoming;
  V top;  // The largest exponent: -inf if every label is forbidden, and +inf if any is NaN.

 private:
  template <class Size>
  FCL_INLINE V largest_exponent(const Layout& layout, Size size) const {
    const auto exponent = [&](Index at) FCL_LAMBDA {
      return nan_to_infinity(exponent_of_exp(layout.pad(load(emissions + at), at)) +
                             load(incoming.exponents + at));
    };
    return Layout::across_labels(largest_in_row<T>(size, exponent), kLargest);
  }

  // Subtracts the best label's emission and its incoming exponent from their rows, each if it is
  // huge. Equal huge numbers then cancel exactly, and do not swallow the others.
  static FCL_OUTLINE void shift_best_to_zero(const Layout& layout, const T* scores,
                                             const T* exponents, Index size, T* result,
                                             Index stride, V (&offsets)[2]) {
    const auto score = [&](Index at) { return layout.pad(load(scores + at), at); };
    const auto both = [&](Index at) { return score(at) + load(exponents + at) * T(kLogOfTwo); };
    const auto largest = [&](const auto& value) {
      return Layout::across_labels(largest_in_row<T>(size, value), kLargest);
    };
    const V best = largest(both);
    const V own = largest([&](Index at) { return both(at) == best ? score(at) : -kInfinity<T>; });
    const V heard = largest([&](Index at) {
      return ((both(at) == best) & (score(at) == own)) ? load(exponents + at) : -kInfinity<T>;
    });
    const auto is_finite = magnitude(best) < kInfinity<T>;
    offsets[0] = is_finite ? offset_for(own) : V{};
    offsets[1] = is_finite ? offset_for(heard) : V{};
    for (Index at = 0; at < size; at += kLanes) {
      // A label that a message forbids stays so, even if its shifted emission overflows.
      store(result + at, score(at) < kInfinity<T>
                             ? min(score(at) - offsets[0], broadcast(kLargestFinite<T> / 2))
                             : score(at));
      store(result + stride + at, load(exponents + at) - offsets[1]);
    }
  }
};

// The start or the end scores of a node as one more message to it. Null scores count as zeros.
template <class Layout, class T = typename Layout::Scalar>
class BoundaryMessage {
 public:
  BoundaryMessage(const Call<T>& call, const Layout& layout, const T* scores)
      : row(allocate_extended<T>(call.workspace, call.plan.row_size)),
        size_(call.structure.label_count),
        row_size_(call.plan.row_size) {
    fill_row(row.mantissas, row_size_, T(1));
    clear(row.exponents, row_size_);
    if (scores) set(layout, scores);
  }

  FCL_INLINE void set(const Layout& layout, const T* scores) {
    if (scores == std::exchange(scores_, scores)) return;
    layout.spread(scores, scores + size_, row.exponents);
    offset = exponentiate_row(row, row_size_);
  }

  const ExtendedRow<T> row;
  T offset = 0;

 private:
  const Index size_, row_size_;
  const T* scores_ = nullptr;
};

}  // namespace fcl::FCL_TARGET::crf
