// The vector exponential, for floats and doubles. Include it only from a kernels.cpp.
#pragma once

#include "common/simd.h"

namespace fcl::FCL_TARGET {

// Arguments of this size or less have a normal exponential.
template <class T>
constexpr T kExpLimit = sizeof(T) == 4 ? 87 : 708;

// exp(x) = scale * (1 + excess). Kept apart, they also give exp(x) - 1 without cancellation.
template <class V>
struct Exponential {
  V scale;
  V excess;
};

// A variable, because GCC turns a comparison with a constant into a blend, not a min or max.
template <class T, int Factor>
inline T exp_argument_limit = kExpLimit<T> / Factor;

// Of r^power in the Taylor series of 2^r.
constexpr double exp2_coefficient(int power) {
  return power == 0 ? 1.0 : exp2_coefficient(power - 1) * 0.69314718055994530942 / power;
}

// Splits exp(Factor * x), with the argument clamped to +-kExpLimit. NaN gives a NaN excess.
template <int Factor = 1, class V>
FCL_INLINE Exponential<V> split_exp(V x) {
  using T = ScalarOf<V>;
  constexpr bool single = sizeof(T) == 4;
  constexpr int mantissa_bits = single ? 23 : 52, size = Factor < 0 ? -Factor : Factor;
  // Adding this rounds to an integer and leaves its biased exponent in the low mantissa bits.
  constexpr T rounder = T(3LL << (mantissa_bits - 1)) + (single ? 127 : 1023);
  // Rounding this constant costs no more accuracy than the rounding of x itself has.
  constexpr T to_base_two = T(Factor * 1.44269504088896340736);
  // Taylor terms needed for the last bit on |remainder| <= 1/2.
  constexpr int degree = single ? 6 : 13;

  x = max(broadcast(exp_argument_limit<T, -size>), x);
  x = min(broadcast(exp_argument_limit<T, size>), x);
  const V shifted = x * to_base_two + rounder;
  const V remainder = x * to_base_two - (shifted - rounder);
  V series = broadcast(T(exp2_coefficient(degree)));
  unroll<degree - 1>([&](auto term) FCL_LAMBDA {
    constexpr T coefficient = T(exp2_coefficient(degree - 1 - decltype(term){}));
    series = series * remainder + coefficient;
  });
  using Bits = Vector<std::conditional_t<single, std::uint32_t, std::uint64_t>>;
  return {V(Bits(shifted) << mantissa_bits), series * remainder};
}

}  // namespace fcl::FCL_TARGET
