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

constexpr double inverse_factorial(int n) { return n <= 1 ? 1.0 : inverse_factorial(n - 1) / n; }

// Clamps x to +-kExpLimit. NaN gives a NaN excess.
template <class V>
FCL_INLINE Exponential<V> split_exp(V x) {
  using T = ScalarOf<V>;
  constexpr bool single = sizeof(T) == 4;
  constexpr int mantissa_bits = single ? 23 : 52;
  // Adding this rounds to an integer and leaves its biased exponent in the low mantissa bits.
  constexpr T rounder = T(3LL << (mantissa_bits - 1)) + (single ? 127 : 1023);
  // ln 2 in two parts, the first so short that its product with any exponent is exact.
  constexpr T ln2_high = 0.693145751953125, ln2_low = T(1.42860682030941723212e-6);
  // Taylor terms needed for the last bit on |remainder| <= ln(2) / 2.
  constexpr int degree = single ? 7 : 13;

  x = min(broadcast(kExpLimit<T>), max(broadcast(-kExpLimit<T>), x));
  const V shifted = x * T(1.44269504088896340736) + rounder;
  const V exponent = shifted - rounder;
  const V remainder = x - exponent * ln2_high - exponent * ln2_low;
  V series = broadcast(T(inverse_factorial(degree)));
  unroll<degree - 2>([&](auto term) FCL_LAMBDA {
    constexpr T coefficient = T(inverse_factorial(degree - 1 - decltype(term){}));
    series = series * remainder + coefficient;
  });
  using Bits = Vector<std::conditional_t<single, std::uint32_t, std::uint64_t>>;
  return {V(Bits(shifted) << mantissa_bits), series * (remainder * remainder) + remainder};
}

}  // namespace fcl::FCL_TARGET
