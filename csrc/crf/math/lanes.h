// Vector helpers for the tree CRF. Like all the headers in crf/'s subfolders, this may be included
// only from a file named *kernels.cpp.
#pragma once

#include <new>

#include "crf/kernels.h"
#include "simd/prefetch.h"
#include "simd/range.h"
#include "simd/vectors.h"

namespace fcl::FCL_TARGET::crf {

using namespace fcl::tree_crf;

#define FCL_OUTLINE __attribute__((noinline))

template <class T>
constexpr T kInfinity = T(__builtin_inf());
template <class T>
constexpr T kLargestFinite = T(sizeof(T) == 4 ? __FLT_MAX__ : __DBL_MAX__);
template <class T>
constexpr T kNaN = T(__builtin_nan(""));
template <class T>
constexpr T kLeastNormal = T(sizeof(T) == 4 ? __FLT_MIN__ : __DBL_MIN__);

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

// Objects in the workspace, which nothing destroys.
template <class Object, class Make>
Object* make_array(Workspace& workspace, Index count, const Make& make) {
  Object* objects = allocate<Object>(workspace, count);
  for (Index index = 0; index < count; ++index) new (objects + index) Object(make(index));
  return objects;
}

// `size` is a whole number of vectors.
template <class T>
FCL_INLINE T* fill_row(T* row, Index size, T value) {
  for (Index at = 0; at < size; at += kLanesOf<T>) store(row + at, broadcast(value));
  return row;
}

// A row that may be read a vector before its start and a vector past its end.
template <class T>
T* allocate_with_margins(Workspace& workspace, Index size) {
  return allocate_zeros<T>(workspace, size + 2 * kLanesOf<T>) + kLanesOf<T>;
}

// Long rows lie an odd number of cache lines apart, or a column would crowd into a few cache sets.
template <class T>
Index spaced(Index size) {
  constexpr Index line = 64 / sizeof(T);
  return size < 4 * line ? size : (ceil_div(size, line) | 1) * line;
}

template <class T, int... Lanes>
FCL_INLINE Vector<T> lane_numbers(std::integer_sequence<int, Lanes...>) {
  return Vector<T>{T(Lanes)...};
}
template <class T>
FCL_INLINE Vector<T> lane_numbers() {
  return lane_numbers<T>(std::make_integer_sequence<int, kLanesOf<T>>{});
}

constexpr auto kLargest = [](auto a, auto b) FCL_LAMBDA { return max(a, b); };
constexpr auto kSmallest = [](auto a, auto b) FCL_LAMBDA { return min(a, b); };
constexpr auto kSum = [](auto a, auto b) FCL_LAMBDA { return a + b; };

// Combines value(index) for each multiple of Stride in a range, in two chains of steps that can
// overlap. If a value is NaN, kLargest and kSmallest pass it over.
template <int Stride = 1, class V, class Combine, class Value>
FCL_INLINE V reduce(Range range, V none, const Combine& combine, const Value& value) {
  V even = none, odd = none;
  Index at = range.begin;
  for (; at + Stride < range.end; at += 2 * Stride) {
    even = combine(value(at), even);
    odd = combine(value(at + Stride), odd);
  }
  if (at < range.end) even = combine(value(at), even);
  return combine(even, odd);
}

// These take value(offset) for each vector of a row.
template <class T, class Value>
FCL_INLINE Vector<T> largest_in_row(Index size, const Value& value) {
  return reduce<kLanesOf<T>>({0, size}, broadcast(-kInfinity<T>), kLargest, value);
}
template <class T, class Value>
FCL_INLINE Vector<T> smallest_in_row(Index size, const Value& value) {
  return reduce<kLanesOf<T>>({0, size}, broadcast(kInfinity<T>), kSmallest, value);
}
template <class T, class Value>
FCL_INLINE Vector<T> sum_in_row(Index size, const Value& value) {
  return reduce<kLanesOf<T>>({0, size}, broadcast(T(-0.0)), kSum, value);  // Adding -0.0 is free.
}

// A maximum of these is +inf if any value is NaN, which is how a sample's total learns of it.
template <class V>
FCL_INLINE V nan_to_infinity(V values) {
  return min(values, broadcast(kInfinity<ScalarOf<V>>));
}

FCL_INLINE double infinity_to_nan(double total) {
  return total == kInfinity<double> ? kNaN<double> : total;
}

// Subtracting this from -inf gives -inf, where subtracting -inf itself would give NaN.
template <class V>
FCL_INLINE V finite(V top) {
  return max(top, broadcast(-kLargestFinite<ScalarOf<V>>));
}

template <class V>
FCL_INLINE V magnitude(V values) {
  return max(values, -values);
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

using FCL_TARGET::transpose;
FCL_INLINE void transpose(Vector<double> (&rows)[kLanesOf<double>]) {
  for (int row = 0; row < kLanesOf<double>; ++row) {
    for (int lane = 0; lane < row; ++lane) {
      const double value = rows[row][lane];
      rows[row][lane] = rows[lane][row];
      rows[lane][row] = value;
    }
  }
}

// Transposes a vector's count of vectors, which `source(i)` and `destination(i)` locate.
template <class Source, class Destination>
FCL_INLINE void transpose_square(const Source& source, const Destination& destination) {
  Floats rows[kLanes];
  unroll<kLanes>([&](auto row) FCL_LAMBDA { rows[row] = load(source(row)); });
  transpose(rows);
  unroll<kLanes>([&](auto row) FCL_LAMBDA { store(destination(row), rows[row]); });
}

template <class T, class Size>
FCL_INLINE void copy_row(T* destination, const T* source, Size size) {
  for (Index at = 0; at < size; at += kLanesOf<T>) store(destination + at, load(source + at));
}

// Calls body(size) with a constant for short rows of floats, whose loops would otherwise cost more
// than what is in them.
template <class T, class Body>
FCL_INLINE void with_row_size(Index size, const Body& body) {
  if constexpr (std::is_same_v<T, float>) {
    if (size == kLanes) return body(Constant<kLanes>{});
    if (size == 2 * kLanes) return body(Constant<2 * kLanes>{});
    if (size == 3 * kLanes) return body(Constant<3 * kLanes>{});
    if (size == 4 * kLanes) return body(Constant<4 * kLanes>{});
  }
  body(size);
}

// A row that is +inf for `size` labels and -inf in the padding. The minimum with it pads a row that
// has run on into the next, and turns NaN into +inf.
template <class T>
const T* allocate_caps(Workspace& workspace, Index size) {
  const Index padded = round_up(size, kLanesOf<T>);
  T* caps = allocate<T>(workspace, padded);
  for (Index at = 0; at < padded; ++at) caps[at] = at < size ? kInfinity<T> : -kInfinity<T>;
  return caps;
}

}  // namespace fcl::FCL_TARGET::crf
