// Weights in extended range: mantissa * 2^exponent, with the exponent in a float of its own.
//
// Like logarithms, these never underflow, and a forbidden label is exact: its exponent is -inf.
// Unlike logarithms, they need no exp or log from one edge to the next, and a label that has fallen
// far behind keeps all its digits. A mantissa is always positive and finite, so NaN and +inf scores
// show only in the exponent.
#pragma once

#if defined(__FMA__)
#include <immintrin.h>
#endif

#include "crf/math/transcendental.h"

namespace fcl::FCL_TARGET::crf {

// Up to this size, exponents are exact and so are sums of a few. A larger score is first taken out
// of its row in log space, as an *offset* that goes straight to the sample's total.
template <class T>
constexpr T kLargestExponent = 1 << 21;

// Products with a table use plain weights, which do underflow. That takes less than the smallest
// normal number from each term, which a sum of at least 2 to this power cannot notice, even with a
// million terms. A lower sum is redone in extended range.
template <class T>
constexpr T kLeastSumExponent = sizeof(T) == 4 ? -82 : -930;

// The same where marginals have a gradient. That is divided by the sums, and may be huge already,
// as it is after a logarithm.
template <class T>
constexpr T kLeastSumExponentForExpectations = sizeof(T) == 4 ? -26 : -332;

template <class V>
struct Extended {
  V mantissa, exponent;
};

// For a positive normal number, with the mantissa in [1, 2). Zero gives finite parts.
template <class V>
FCL_INLINE Extended<V> split(V x) {
  using T = ScalarOf<V>;
  using F = Format<T>;
  using Bits = Vector<typename F::Word>;
  constexpr typename F::Word unit = typename F::Word(1) << F::kMantissaBits;
  return {V((Bits(x) & (unit - 1)) | Bits(broadcast(T(1)))),
          V((Bits(x) >> F::kMantissaBits) | Bits(broadcast(T(unit)))) - T(unit + F::kBias)};
}

// log(2) in two parts. The first has 32 bits, so its product with an exponent is exact.
constexpr double kLogOfTwoHigh = 0x1.62e42feep-1, kLogOfTwoLow = 0x1.a39ef35793c76p-33;

// score + exponent * log(2), with only one rounding at the size of the result.
FCL_INLINE double add_exponent(double score, double exponent) {
  return score + exponent * kLogOfTwoLow + exponent * kLogOfTwoHigh;
}

// x - exponent * log(2), without rounding the product (Cody and Waite's reduction).
template <class V>
FCL_INLINE V remainder_of_exp(V x, V exponent) {
  using T = ScalarOf<V>;
  if constexpr (!Format<T>::kSingle) {
    return x - exponent * kLogOfTwoHigh - exponent * kLogOfTwoLow;
  } else {
    // Compilers fuse a multiply-add only when they optimise, and this one must be fused.
    [[maybe_unused]] constexpr float high = float(kLogOfTwo), low = float(kLogOfTwo - high);
#if defined(__FMA__) && FCL_VECTOR_BYTES == 32
    return V(_mm256_fnmadd_ps(exponent, broadcast(high), x)) - exponent * low;
#elif defined(__AVX512F__) && FCL_VECTOR_BYTES == 64
    return V(_mm512_fnmadd_ps(exponent, broadcast(high), x)) - exponent * low;
#else
    typedef double Wide __attribute__((vector_size(2 * FCL_VECTOR_BYTES)));
    return __builtin_convertvector(
        __builtin_convertvector(x, Wide) - __builtin_convertvector(exponent, Wide) * kLogOfTwo, V);
#endif
  }
}

// Calls take(offset, exp(read(offset)) in extended range) on the vectors of `size` scalars.
template <class T, class Size, class Read, class Take>
FCL_INLINE void exponentiate_extended(Size size, const Read& read, const Take& take) {
  using V = Vector<T>;
  in_groups<T>(size, [&](Index at, auto count) FCL_LAMBDA {
    constexpr int vectors = decltype(count){};
    V mantissas[vectors], exponents[vectors];
    unroll<vectors>([&](auto i) FCL_LAMBDA {
      const V x = read(at + i * kLanesOf<T>);
      exponents[i] = exponent_of_exp(x);
      // Only an infinite or a huge score leaves a remainder outside these bounds.
      mantissas[i] =
          min(max(remainder_of_exp(x, exponents[i]), broadcast(T(-0.5))), broadcast(T(0.5)));
    });
    small_exponentials(mantissas);
    unroll<vectors>([&](auto i) FCL_LAMBDA {
      take(at + i * kLanesOf<T>, Extended<V>{mantissas[i], exponents[i]});
    });
  });
}

// What to take out of scores whose largest is `top`: nothing, unless that is huge or +inf.
template <class V>
FCL_INLINE V offset_for(V top) {
  using T = ScalarOf<V>;
  const auto is_huge = magnitude(top) > T(kLargestExponent<T> * kLogOfTwo);
  return (is_huge & (top > -kInfinity<T>)) ? top : V{};
}

// Has the call checked for dead labels (dead_labels.h) if a huge score is being taken out.
template <class V>
FCL_INLINE void report_if_huge(V top, Route& route) {
  if (any(offset_for(top) > 0)) __atomic_store_n(&route.met_huge_score, true, __ATOMIC_RELAXED);
}

// A row of weights in extended range.
template <class T>
struct ExtendedRow {
  T *mantissas, *exponents;

  FCL_INLINE Extended<Vector<std::remove_const_t<T>>> at(Index offset) const {
    return {load(mantissas + offset), load(exponents + offset)};
  }

  FCL_INLINE void set(Index offset, Extended<Vector<std::remove_const_t<T>>> value) const {
    store(mantissas + offset, value.mantissa);
    store(exponents + offset, value.exponent);
  }

  FCL_INLINE ExtendedRow<const T> view() const { return {mantissas, exponents}; }

  FCL_INLINE ExtendedRow operator+(Index offset) const {
    return {mantissas + offset, exponents + offset};
  }
};

template <class T>
ExtendedRow<T> allocate_extended(Workspace& workspace, Index size) {
  return {allocate<T>(workspace, size), allocate<T>(workspace, size)};
}

// Replaces the scores in `row.exponents` by their exponentials. Returns the offset that it has
// taken out, which is +inf if any is NaN.
template <class T>
FCL_OUTLINE T exponentiate_row(ExtendedRow<T> row, Index size) {
  using V = Vector<T>;
  const V top = largest_in_row<T>(
      size, [&](Index at) FCL_LAMBDA { return nan_to_infinity(load(row.exponents + at)); });
  const V offset = offset_for(across_lanes(top, kLargest));
  exponentiate_extended<T>(
      size, [&](Index at) FCL_LAMBDA { return load(row.exponents + at) - offset; },
      [&](Index at, Extended<V> weight) FCL_LAMBDA { row.set(at, weight); });
  return offset[0];
}

}  // namespace fcl::FCL_TARGET::crf
