// Exponentials and logarithms of many rows at once.
//
// Each is a long chain of dependent steps, so several vectors go through every step together.
#pragma once

#include "crf/lanes.h"

namespace fcl::FCL_TARGET::crf {

template <class T>
struct Format {
  static constexpr bool kSingle = sizeof(T) == 4;
  static constexpr int kMantissaBits = kSingle ? 23 : 52, kBias = kSingle ? 127 : 1023;
  using Word = std::conditional_t<kSingle, std::uint32_t, std::uint64_t>;
};

constexpr double kLogOfTwo = 0.69314718055994531;

// The exponential of this, and of anything less, is exactly zero.
template <class T>
constexpr T kLeastExponent = T(-Format<T>::kBias * kLogOfTwo);

constexpr double taylor_coefficient(int n) { return n <= 1 ? 1.0 : taylor_coefficient(n - 1) / n; }

// For arguments that are at most zero but for rounding.
template <class V, int Count>
FCL_INLINE void exponentials(V (&x)[Count]) {
  using T = ScalarOf<V>;
  using F = Format<T>;
  // Adding this rounds to an integer and leaves its biased exponent in the low mantissa bits.
  constexpr T rounder = T(3LL << (F::kMantissaBits - 1)) + F::kBias;
  constexpr int degree = F::kSingle ? 6 : 13;
  V shifted[Count], series[Count];
  const auto each = [](const auto& step) FCL_LAMBDA { unroll<Count>(step); };
  each([&](auto i)
           FCL_LAMBDA { x[i] = min(max(x[i], broadcast(kLeastExponent<T>)), broadcast(T(40))); });
  each([&](auto i) FCL_LAMBDA { shifted[i] = x[i] * T(1 / kLogOfTwo) + rounder; });
  // The error of this reduction is below the rounding that x has already had.
  each([&](auto i) FCL_LAMBDA { x[i] -= (shifted[i] - rounder) * T(kLogOfTwo); });
  each([&](auto i) FCL_LAMBDA { series[i] = broadcast(T(taylor_coefficient(degree))); });
  unroll<degree>([&](auto term) FCL_LAMBDA {
    constexpr T coefficient = T(taylor_coefficient(degree - 1 - decltype(term){}));
    each([&](auto i) FCL_LAMBDA { series[i] = series[i] * x[i] + coefficient; });
  });
  each([&](auto i) FCL_LAMBDA {
    x[i] = series[i] * V(Vector<typename F::Word>(shifted[i]) << F::kMantissaBits);
  });
}

// Accurate for positive normal numbers, and finite for all others.
template <class V, int Count>
FCL_INLINE void logarithms(V (&x)[Count]) {
  using T = ScalarOf<V>;
  using F = Format<T>;
  using Bits = Vector<typename F::Word>;
  constexpr typename F::Word unit = typename F::Word(1) << F::kMantissaBits;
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

// Applies `function` to `count` vectors, which `read(i)` gives and `write(i, vector)` takes.
// A larger group would spill registers.
template <int Group = FCL_REGISTERS / 8, class Read, class Function, class Write>
FCL_INLINE void apply_in_groups(Index count, const Read& read, const Function& function,
                                const Write& write, Index first = 0) {
  for (; first + Group <= count; first += Group) {
    decltype(read(0)) values[Group];
    unroll<Group>([&](auto i) FCL_LAMBDA { values[i] = read(first + i); });
    function(values);
    unroll<Group>([&](auto i) FCL_LAMBDA { write(first + i, values[i]); });
  }
  if constexpr (Group > 1) apply_in_groups<1>(count, read, function, write, first);
}

constexpr auto kExponentials = [](auto& x) FCL_LAMBDA { exponentials(x); };
constexpr auto kLogarithms = [](auto& x) FCL_LAMBDA { logarithms(x); };

template <class T, class Function>
FCL_INLINE void apply_to_rows(const T* source, T* result, Index rows, Index size, Index stride,
                              const Function& function) {
  constexpr int lanes = kLanesOf<T>;
  const Index runs = size == stride ? 1 : rows, run = size == stride ? rows * size : size;
  for (Index at = 0; at < runs * stride; at += stride) {
    apply_in_groups(
        run / lanes, [&](Index i) FCL_LAMBDA { return load(source + at + i * lanes); }, function,
        [&](Index i, Vector<T> values) FCL_LAMBDA { store(result + at + i * lanes, values); });
  }
}

template <class T>
__attribute__((noinline)) void exponentiate(T* values, Index rows, Index size, Index stride) {
  apply_to_rows(values, values, rows, size, stride, kExponentials);
}

template <class T>
__attribute__((noinline)) void take_logarithms(const T* values, T* result, Index rows, Index size,
                                               Index stride) {
  apply_to_rows(values, result, rows, size, stride, kLogarithms);
}

}  // namespace fcl::FCL_TARGET::crf
