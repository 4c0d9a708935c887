// Vectors of the target's width. Include it only from a kernels.cpp.
//
// Everything a kernel calls lives in the target's own namespace. An inline function from outside
// it (std::min, std::vector) could be linked in its AVX-512 form and then run on any machine.
#pragma once

#include <utility>

#include "runtime/view.h"

namespace fcl::FCL_TARGET {

template <class T>
struct VectorOf {
  typedef T type __attribute__((vector_size(FCL_VECTOR_BYTES)));
  typedef T unaligned __attribute__((vector_size(FCL_VECTOR_BYTES), aligned(sizeof(T))));
};

template <class T>
using Vector = typename VectorOf<T>::type;

template <class T>
constexpr int kLanesOf = FCL_VECTOR_BYTES / sizeof(T);

// The scalar type of a vector, and the integer vector that its comparisons give.
template <class V>
using ScalarOf = std::decay_t<decltype(V{}[0])>;
template <class V>
using MaskOf = decltype(V{} < V{});

using Floats = Vector<float>;
constexpr int kLanes = kLanesOf<float>;

// These work on scalars and on vectors, and return `b` when either argument is NaN.
template <class T>
constexpr FCL_INLINE T min(T a, T b) {
  return a < b ? a : b;
}
template <class T>
constexpr FCL_INLINE T max(T a, T b) {
  return a > b ? a : b;
}

// Against a constant, GCC would make a comparison and a blend of these.
#if defined(__AVX__) && FCL_VECTOR_BYTES == 32
FCL_INLINE Floats min(Floats a, Floats b) { return __builtin_ia32_minps256(a, b); }
FCL_INLINE Floats max(Floats a, Floats b) { return __builtin_ia32_maxps256(a, b); }
#elif defined(__AVX512F__) && !defined(__clang__)
constexpr int kCurrentRounding = 4;
FCL_INLINE Floats min(Floats a, Floats b) {
  return __builtin_ia32_minps512_mask(a, b, a, -1, kCurrentRounding);
}
FCL_INLINE Floats max(Floats a, Floats b) {
  return __builtin_ia32_maxps512_mask(a, b, a, -1, kCurrentRounding);
}
#endif

template <class T>
FCL_INLINE Vector<T> broadcast(T value) {
  return value - Vector<T>{};  // Subtracting zero keeps -0.0, so it compiles to nothing.
}

FCL_INLINE Floats magnitude(Floats values) { return Floats(MaskOf<Floats>(values) & 0x7fffffff); }

FCL_INLINE Floats square_root(Floats values) {
#if defined(__AVX__) && FCL_VECTOR_BYTES == 32 && !defined(__clang__)
  return __builtin_ia32_sqrtps256(values);
#else
  Floats roots;
  for (int lane = 0; lane < kLanes; ++lane) roots[lane] = __builtin_sqrtf(values[lane]);
  return roots;
#endif
}

FCL_INLINE float sum_of_lanes(Floats values) {
  float total = 0;
  for (int lane = 0; lane < kLanes; ++lane) total += values[lane];
  return total;
}

template <class T>
FCL_INLINE Vector<T> load(const T* source) {
  return *reinterpret_cast<const typename VectorOf<T>::unaligned*>(source);
}

template <class T>
FCL_INLINE void store(T* destination, Vector<T> value) {
  *reinterpret_cast<typename VectorOf<T>::unaligned*>(destination) = value;
}

// Loads `count` lanes that lie `stride` apart; the other lanes are zero.
template <class T>
FCL_INLINE Vector<T> load_lanes(const T* source, Index count, Index stride = 1) {
  if (count >= kLanesOf<T> && stride == 1) return load(source);
  Vector<T> value{};
  for (int lane = 0; lane < kLanesOf<T>; ++lane) {
    if (lane < count) value[lane] = source[lane * stride];
  }
  return value;
}

template <class T>
FCL_INLINE void store_lanes(T* destination, Vector<T> value, Index count, Index stride = 1) {
  if (count >= kLanesOf<T> && stride == 1) return store(destination, value);
  for (int lane = 0; lane < kLanesOf<T>; ++lane) {
    if (lane < count) destination[lane * stride] = value[lane];
  }
}

// Calls body(0), ..., body(Count - 1) with arguments that are constant expressions.
template <int Value>
struct Constant {
  constexpr operator int() const { return Value; }
};
template <class Body, int... Values>
FCL_INLINE void unroll(const Body& body, std::integer_sequence<int, Values...>) {
  (body(Constant<Values>{}), ...);
}
template <int Count, class Body>
FCL_INLINE void unroll(const Body& body) {
  unroll(body, std::make_integer_sequence<int, Count>{});
}
#define FCL_LAMBDA __attribute__((always_inline))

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

// Of a comparison's result, whose lanes are 0 or -1.
template <class Mask>
FCL_INLINE bool any(Mask mask) {
#if defined(__AVX2__) && FCL_VECTOR_BYTES == 32
  return __builtin_ia32_movmskps256(Floats(mask)) != 0;
#else
  const auto either = [](auto a, auto b) FCL_LAMBDA { return a | b; };
  return across_lanes(Vector<std::int64_t>(mask), either)[0] != 0;
#endif
}

// Lane i of the result is lane Pattern::source(i) of a and b laid end to end.
template <class Pattern, int... Lanes>
FCL_INLINE Floats shuffle(Floats a, Floats b, std::integer_sequence<int, Lanes...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pattern::source(Lanes)...);
#else
  return __builtin_shuffle(a, b, MaskOf<Floats>{Pattern::source(Lanes)...});
#endif
}
template <class Pattern>
FCL_INLINE Floats shuffle(Floats a, Floats b) {
  return shuffle<Pattern>(a, b, std::make_integer_sequence<int, kLanes>{});
}

// Interleaves one half of each run of four lanes, which is one instruction on every target.
template <int Half>
struct Interleave {
  static constexpr int source(int lane) {
    return lane % 2 * kLanes + lane / 4 * 4 + Half * 2 + lane % 4 / 2;
  }
};

// Pairs the even (Half = 0) or odd runs of Width lanes.
template <int Width, int Half>
struct PairRuns {
  static constexpr int source(int lane) {
    return lane / Width % 2 * (kLanes - Width) + Half * Width + lane;
  }
};

// Lane i of the result is the sum of the lanes of rows[i].
FCL_INLINE Floats sums_of_lanes(const Floats (&rows)[kLanes]) {
  Floats sums[kLanes / 4];
  const auto fold = [](Floats a, Floats b) FCL_LAMBDA {
    return shuffle<Interleave<0>>(a, b) + shuffle<Interleave<1>>(a, b);
  };
  unroll<kLanes / 4>([&](auto block) FCL_LAMBDA {
    const Floats* four = rows + 4 * block;
    sums[block] = fold(fold(four[0], four[2]), fold(four[1], four[3]));
  });
  unroll<kLanes / 8>([&](auto stage) FCL_LAMBDA {
    constexpr int width = 4 << decltype(stage){};
    unroll<kLanes / 2 / width>([&](auto pair) FCL_LAMBDA {
      const Floats a = sums[2 * pair], b = sums[2 * pair + 1];
      sums[pair] = shuffle<PairRuns<width, 0>>(a, b) + shuffle<PairRuns<width, 1>>(a, b);
    });
  });
  return sums[0];
}

FCL_INLINE void transpose(Floats (&rows)[kLanes]) {
  unroll<kLanes / 4>([&](auto block) FCL_LAMBDA {
    Floats* four = rows + 4 * block;
    const Floats low_even = shuffle<Interleave<0>>(four[0], four[2]);
    const Floats high_even = shuffle<Interleave<1>>(four[0], four[2]);
    const Floats low_odd = shuffle<Interleave<0>>(four[1], four[3]);
    const Floats high_odd = shuffle<Interleave<1>>(four[1], four[3]);
    four[0] = shuffle<Interleave<0>>(low_even, low_odd);
    four[1] = shuffle<Interleave<1>>(low_even, low_odd);
    four[2] = shuffle<Interleave<0>>(high_even, high_odd);
    four[3] = shuffle<Interleave<1>>(high_even, high_odd);
  });
  unroll<kLanes / 8>([&](auto stage) FCL_LAMBDA {
    constexpr int width = 4 << decltype(stage){};
    unroll<kLanes / 2>([&](auto pair) FCL_LAMBDA {
      const int row = pair / width * 2 * width + pair % width;
      const Floats a = rows[row], b = rows[row + width];
      rows[row] = shuffle<PairRuns<width, 0>>(a, b);
      rows[row + width] = shuffle<PairRuns<width, 1>>(a, b);
    });
  });
}

}  // namespace fcl::FCL_TARGET
