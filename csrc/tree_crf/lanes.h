// Vector arithmetic for the tree CRF. Include it only from kernels.cpp, like the headers on top.
#pragma once

#include "common/simd.h"
#include "tree_crf/problem.h"

namespace fcl::FCL_TARGET::crf {

using namespace fcl::tree_crf;

template <class T>
constexpr T kInfinity = T(__builtin_inf());
template <class T>
constexpr T kLargestFinite = T(sizeof(T) == 4 ? __FLT_MAX__ : __DBL_MAX__);
template <class T>
constexpr T kNaN = T(__builtin_nan(""));

template <class T>
FCL_INLINE void clear(T* values, Index count) {
  __builtin_memset(values, 0, count * sizeof(T));
}

template <class T>
T* allocate_zeros(Workspace& workspace, Index count) {
  T* values = allocate<T>(workspace, count);
  clear(values, count);
  return values;
}

template <class T, int... Lanes>
FCL_INLINE Vector<T> lane_numbers(std::integer_sequence<int, Lanes...>) {
  return Vector<T>{T(Lanes)...};
}
template <class T>
FCL_INLINE Vector<T> lane_numbers() {
  return lane_numbers<T>(std::make_integer_sequence<int, kLanesOf<T>>{});
}

template <int Distance, class V, int... Lanes>
FCL_INLINE V swap_lanes(V values, std::integer_sequence<int, Lanes...>) {
  return V{values[Lanes ^ Distance]...};
}

// Leaves the combination of all lanes in every lane.
template <int Distance = 1, class V, class Combine>
FCL_INLINE V across_lanes(V values, Combine combine) {
  constexpr int lanes = kLanesOf<ScalarOf<V>>;
  if constexpr (Distance == lanes) {
    return values;
  } else {
    const V others = swap_lanes<Distance>(values, std::make_integer_sequence<int, lanes>{});
    return across_lanes<2 * Distance>(combine(values, others), combine);
  }
}

constexpr auto kLargest = [](auto a, auto b) FCL_LAMBDA { return max(a, b); };
constexpr auto kSmallest = [](auto a, auto b) FCL_LAMBDA { return min(a, b); };
constexpr auto kSum = [](auto a, auto b) FCL_LAMBDA { return a + b; };

// A maximum of these is +inf if any value is NaN, which is how a sample's total learns of it.
template <class V>
FCL_INLINE V nan_to_infinity(V values) {
  return min(values, broadcast(kInfinity<ScalarOf<V>>));
}

template <class Mask>
FCL_INLINE bool any(Mask mask) {
#if defined(__AVX2__) && FCL_VECTOR_BYTES == 32
  return __builtin_ia32_movmskps256(Floats(mask)) != 0;
#else
  const auto either = [](auto a, auto b) FCL_LAMBDA { return a | b; };
  return across_lanes(Vector<std::int64_t>(mask), either)[0] != 0;
#endif
}

// Loads up to a vector from an array that ends at `limit`.
template <class T>
FCL_INLINE Vector<T> load_padded(const T* source, Index count, const T* limit,
                                 T padding = -kInfinity<T>) {
  if (count >= kLanesOf<T>) return load(source);
  Vector<T> values{};
  if (__builtin_expect(limit - source >= kLanesOf<T>, true)) {
    values = load(source);
  } else {
    __builtin_memcpy(&values, source, count * sizeof(T));
  }
  return lane_numbers<T>() < T(count) ? values : broadcast(padding);
}

// Stores up to a vector, in pieces: a masked store is slower on AMD, and absent on ARM.
template <class T>
FCL_INLINE void store_first(T* destination, Vector<T> values, Index count) {
  if (count >= kLanesOf<T>) return store(destination, values);
  T lanes[kLanesOf<T>];
  store(lanes, values);
  unroll<__builtin_ctz(kLanesOf<T>)>([&](auto bit) FCL_LAMBDA {
    constexpr Index piece = 1 << decltype(bit){};
    const Index first = count & (kLanesOf<T> - 2 * piece);
    if (count & piece) __builtin_memcpy(destination + first, lanes + first, piece * sizeof(T));
  });
}

// Transposes a vector's count of vectors, which `source(i)` and `destination(i)` locate.
template <class T, class Source, class Destination>
FCL_INLINE void transpose_square(const Source& source, const Destination& destination) {
  constexpr int lanes = kLanesOf<T>;
  if constexpr (std::is_same_v<T, float>) {
    Floats rows[lanes];
    unroll<lanes>([&](auto row) FCL_LAMBDA { rows[row] = load(source(row)); });
    transpose(rows);
    unroll<lanes>([&](auto row) FCL_LAMBDA { store(destination(row), rows[row]); });
  } else {
    for (int row = 0; row < lanes; ++row) {
      for (int lane = 0; lane < lanes; ++lane) destination(row)[lane] = source(lane)[row];
    }
  }
}

template <class T>
FCL_INLINE void prefetch(const T* values, Index count) {
  for (Index at = 0; at < count; at += 64 / sizeof(T)) __builtin_prefetch(values + at);
}

}  // namespace fcl::FCL_TARGET::crf
