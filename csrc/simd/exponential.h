// The vector exponential as a fraction, for floats and doubles.
#pragma once

#include "simd/vectors.h"

namespace fcl::FCL_TARGET {

// Arguments of this size or less have a normal exponential.
template <class T>
constexpr T kExpLimit = sizeof(T) == 4 ? 87 : 708;

// exp(x) = scale * (even + odd) / (even - odd). A caller that divides anyway, as sigmoid and tanh
// do, gets by with half the terms that a polynomial needs.
template <class V>
struct Exponential {
  V scale, even, odd;
};

// Of r^(2 term) in the Taylor series of r (2^r + 1) / (2^r - 1).
constexpr double even_coefficient(int term) {
  constexpr double log_two = 0.69314718055994530942;
  constexpr double bernoulli[] = {1,         1.0 / 6,  -1.0 / 30,    1.0 / 42,
                                  -1.0 / 30, 5.0 / 66, -691.0 / 2730};
  double coefficient = 2 * bernoulli[term] / log_two;
  for (int power = 1; power <= 2 * term; ++power) coefficient *= log_two / power;
  return coefficient;
}

// Splits exp(Factor * x), with the argument clamped to +-kExpLimit. NaN gives NaN terms. With
// `Overflows` the clamp is wider by one, where the numerator is zero or infinite.
template <int Factor, bool Overflows = false, class V>
FCL_INLINE Exponential<V> split_exp(V x) {
  using T = ScalarOf<V>;
  constexpr bool single = sizeof(T) == 4;
  constexpr int mantissa_bits = single ? 23 : 52;
  constexpr T limit = (kExpLimit<T> + Overflows) / (Factor < 0 ? -Factor : Factor);
  // Adding this rounds to an integer and leaves its biased exponent in the low mantissa bits.
  constexpr T rounder = T(3LL << (mantissa_bits - 1)) + (single ? 127 : 1023);
  // Rounding this constant costs no more accuracy than the rounding of x itself has.
  constexpr T to_base_two = T(Factor * 1.44269504088896340736);
  // Terms needed for the last bit on |remainder| <= 1/2.
  constexpr int degree = single ? 2 : 6;

  x = min(broadcast(limit), max(broadcast(-limit), x));
  const V shifted = x * to_base_two + rounder;
  const V remainder = x * to_base_two - (shifted - rounder), square = remainder * remainder;
  V even = broadcast(T(even_coefficient(degree)));
  unroll<degree>([&](auto term) FCL_LAMBDA {
    constexpr T coefficient = T(even_coefficient(degree - 1 - decltype(term){}));
    even = even * square + coefficient;
  });
  using Bits = Vector<std::conditional_t<single, std::uint32_t, std::uint64_t>>;
  return {V(Bits(shifted) << mantissa_bits), even, remainder};
}

}  // namespace fcl::FCL_TARGET
