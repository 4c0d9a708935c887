// Exponentials and logarithms of several vectors at once.
//
// Each is a long chain of dependent steps, so several vectors go through every step together.
#pragma once

#include "crf/math/lanes.h"

namespace fcl::FCL_TARGET::crf {

template <class T>
struct Format {
  static constexpr bool kSingle = sizeof(T) == 4;
  static constexpr int kMantissaBits = kSingle ? 23 : 52, kBias = kSingle ? 127 : 1023;
  using Word = std::conditional_t<kSingle, std::uint32_t, std::uint64_t>;
};

constexpr double kLogOfTwo = 0.69314718055994531;

constexpr double taylor_coefficient(int n) { return n <= 1 ? 1.0 : taylor_coefficient(n - 1) / n; }

// As a variable, it is a constant for every compiler. Clang would call the function at run time.
template <class T, int Degree>
constexpr T kTaylorCoefficient = T(taylor_coefficient(Degree));

// Adding this rounds a number to an integer, and leaves that in the low bits of the mantissa.
template <class T>
constexpr T kRounder = T(3LL << (Format<T>::kMantissaBits - 1));

// 2^exponent, for an integer that is not far above zero. Too low a one, or NaN, gives exactly 0.
template <class V>
FCL_INLINE V power_of_two(V exponent) {
  using T = ScalarOf<V>;
  using F = Format<T>;
  const V biased = max(exponent, broadcast(T(-F::kBias))) + (kRounder<T> + F::kBias);
  return V(Vector<typename F::Word>(biased) << F::kMantissaBits);
}

// The integer n for which exp(x) / 2^n is nearest to 1. Infinities and NaN stay as they are.
template <class V>
FCL_INLINE V exponent_of_exp(V x) {
  using T = ScalarOf<V>;
  return (x * T(1 / kLogOfTwo) + kRounder<T>)-kRounder<T>;
}

// Replaces each x, of size at most log(2) / 2, by exp(x). The first term that the Taylor series
// leaves out is then one unit in the last place for floats, and less for doubles.
template <class V, int Count>
FCL_INLINE void small_exponentials(V (&x)[Count]) {
  using T = ScalarOf<V>;
  constexpr int degree = Format<T>::kSingle ? 6 : 13;
  V series[Count];
  unroll<Count>([&](auto i) FCL_LAMBDA { series[i] = broadcast(kTaylorCoefficient<T, degree>); });
  unroll<degree>([&](auto term) FCL_LAMBDA {
    constexpr T coefficient = kTaylorCoefficient<T, degree - 1 - decltype(term){}>;
    unroll<Count>([&](auto i) FCL_LAMBDA { series[i] = series[i] * x[i] + coefficient; });
  });
  unroll<Count>([&](auto i) FCL_LAMBDA { x[i] = series[i]; });
}

// For arguments that are at most zero. Those whose result would be denormal give exactly 0.
template <class V, int Count>
FCL_INLINE void exponentials(V (&x)[Count]) {
  using T = ScalarOf<V>;
  using F = Format<T>;
  constexpr T biased_rounder = kRounder<T> + F::kBias;
  V biased[Count];
  unroll<Count>([&](auto i) FCL_LAMBDA {
    x[i] = max(x[i], broadcast(T(-F::kBias * kLogOfTwo)));
    biased[i] = x[i] * T(1 / kLogOfTwo) + biased_rounder;
    // The error of this reduction is below the rounding that x has already had.
    x[i] -= (biased[i] - biased_rounder) * T(kLogOfTwo);
  });
  small_exponentials(x);
  unroll<Count>([&](auto i) FCL_LAMBDA {
    x[i] *= V(Vector<typename F::Word>(biased[i]) << F::kMantissaBits);
  });
}

// Accurate for positive normal numbers, and finite for all others.
template <class V, int Count>
FCL_INLINE void logarithms(V (&x)[Count]) {
  using T = ScalarOf<V>;
  using F = Format<T>;
  using Bits = Vector<typename F::Word>;
  constexpr typename F::Word unit = typename F::Word(1) << F::kMantissaBits;
  // The ratio below is at most 0.172, so each term of the series gains five bits.
  constexpr int terms = F::kSingle ? 4 : 10;
  const Bits lowest = Bits(broadcast(T(0.70710678118654752)));
  V ratio[Count], square[Count], series[Count];
  const auto each = [](const auto& step) FCL_LAMBDA { unroll<Count>(step); };
  each([&](auto i) FCL_LAMBDA {
    // x = 2^exponent * fraction, with the fraction between sqrt(1/2) and sqrt(2).
    const Bits shifted = Bits(x[i]) + (Bits(broadcast(T(1))) - lowest);
    const V fraction = V((shifted & (unit - 1)) + lowest);
    x[i] = V((shifted >> F::kMantissaBits) | Bits(broadcast(T(unit)))) - T(unit + F::kBias);
    ratio[i] = (fraction - 1) / (fraction + 1);  // log(fraction) = 2 atanh(ratio).
  });
  each([&](auto i) FCL_LAMBDA {
    square[i] = ratio[i] * ratio[i];
    series[i] = broadcast(T(2.0 / (2 * terms - 1)));
  });
  unroll<terms - 1>([&](auto term) FCL_LAMBDA {
    constexpr T coefficient = T(2.0 / (2 * (terms - decltype(term){}) - 3));
    each([&](auto i) FCL_LAMBDA { series[i] = series[i] * square[i] + coefficient; });
  });
  each([&](auto i) FCL_LAMBDA { x[i] = x[i] * T(kLogOfTwo) + series[i] * ratio[i]; });
}

// Calls body(offset, Constant<vectors>) on groups of vectors that cover `size` scalars. A short row
// of constant size is one group. Larger groups than these would spill registers.
template <class T, class Size, class Body>
FCL_INLINE void in_groups(Size size, const Body& body) {
  constexpr int lanes = kLanesOf<T>, group = FCL_REGISTERS / 8 + 1;
  if constexpr (std::is_integral_v<Size>) {
    Index at = 0;
    for (; at + group * lanes <= size; at += group * lanes) body(at, Constant<group>{});
    for (; at < size; at += lanes) body(at, Constant<1>{});
  } else {
    body(Index(0), Constant<Size{} / lanes>{});
  }
}

// Calls write(offset, function(read(offset))) on the vectors of `size` scalars.
template <class T, class Size, class Read, class Function, class Write>
FCL_INLINE void apply_in_groups(Size size, const Read& read, const Function& function,
                                const Write& write) {
  in_groups<T>(size, [&](Index at, auto count) FCL_LAMBDA {
    constexpr int vectors = decltype(count){};
    Vector<T> values[vectors];
    unroll<vectors>([&](auto i) FCL_LAMBDA { values[i] = read(at + i * kLanesOf<T>); });
    function(values);
    unroll<vectors>([&](auto i) FCL_LAMBDA { write(at + i * kLanesOf<T>, values[i]); });
  });
}

constexpr auto kExponentials = [](auto& x) FCL_LAMBDA { exponentials(x); };
constexpr auto kLogarithms = [](auto& x) FCL_LAMBDA { logarithms(x); };

template <class V>
FCL_INLINE V logarithm(V x) {
  V values[] = {x};
  logarithms(values);
  return values[0];
}

template <class T>
FCL_OUTLINE void exponentiate(T* values, Index rows, Index size, Index stride) {
  const Index runs = size == stride ? 1 : rows, run = size == stride ? rows * size : size;
  for (T* row = values; row != values + runs * stride; row += stride) {
    apply_in_groups<T>(
        run, [&](Index at) FCL_LAMBDA { return load(row + at); }, kExponentials,
        [&](Index at, Vector<T> result) FCL_LAMBDA { store(row + at, result); });
  }
}

}  // namespace fcl::FCL_TARGET::crf
