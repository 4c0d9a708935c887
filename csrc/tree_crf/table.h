// The transition table of the edge at hand, in the form that the products read.
#pragma once

#include "tree_crf/products.h"
#include "tree_crf/transcendental.h"

namespace fcl::FCL_TARGET::crf {

// Long rows lie an odd number of cache lines apart, or a column would crowd into a few cache sets.
template <class T>
Index spaced(Index size) {
  constexpr Index line = 64 / sizeof(T);
  return size < 4 * line ? size : (ceil_div(size, line) | 1) * line;
}

// Where an edge's table starts, in the transitions or in their gradient.
FCL_INLINE Index table_offset(const Structure& structure, Index sample, Index node) {
  if (structure.tables == Tables::kShared) return 0;
  if (structure.tables == Tables::kPerSample) node += sample * structure.nodes;
  return node * structure.label_count * structure.label_count;
}

FCL_INLINE Index transitions_size(const Structure& structure) {
  return table_offset(structure, structure.batch - 1, structure.nodes - 1) +
         structure.label_count * structure.label_count;
}

// For sums, score[p][k] = shifts[p] + log(weight[p][k]), and each row's largest weight is 1. For
// maxima, the weights are the scores. A row with NaN or +inf has a shift of +inf.
template <class T>
struct Table {
  static constexpr int kLanes = kLanesOf<T>;

  Table(const Call<T>& call, bool by_child)
      : size(call.structure.label_count),
        padded(round_up(size, kLanes)),
        stride(spaced<T>(padded)),
        limit(call.scores.transitions + transitions_size(call.structure)),
        weights(allocate<T>(call.workspace, padded * stride)),
        strip(by_child ? allocate_zeros<T>(call.workspace, kLanes * stride) : nullptr),
        shifts(allocate<T>(call.workspace, size)) {}

  template <class Semiring>
  __attribute__((noinline)) void prepare(const T* new_scores) {
    scores = new_scores;
    for (Index first = 0; first < size; first += kLanes) {
      const Index count = min<Index>(kLanes, size - first);
      T* rows = strip ? strip : weights + first * stride;
      for (Index row = 0; row < count; ++row) {
        const T top = top_of(first + row);
        const T shift = Semiring::kSums && top > -kInfinity<T> ? top : 0;
        shifts[first + row] = Semiring::kSums || top == kInfinity<T> ? top : 0;
        for (Index at = 0; at < size; at += kLanes) {
          store(rows + row * stride + at, read(first + row, at) - shift);
        }
      }
      if constexpr (Semiring::kSums) exponentiate(rows, count, padded, stride);
      if (strip) transpose_strip(weights + first);
    }
  }

  const Index size, padded, stride;
  const T* const limit;
  const T* scores = nullptr;
  T* const weights;  // [parent's label][child's label], or with `by_child` its transpose.
  T* const strip;    // A vector's count of rows on their way to being transposed.
  T* const shifts;

 private:
  FCL_INLINE Vector<T> read(Index row, Index at) const {
    return load_padded(scores + row * size + at, size - at, limit);
  }

  FCL_INLINE T top_of(Index row) const {
    Vector<T> top = broadcast(-kInfinity<T>);
    for (Index at = 0; at < size; at += kLanes) top = max(top, nan_to_infinity(read(row, at)));
    return across_lanes(top, kLargest)[0];
  }

  void transpose_strip(T* destination) const {
    for (Index at = 0; at < size; at += kLanes) {
      transpose_square<T>([&](Index row) { return strip + row * stride + at; },
                          [&](Index row) { return destination + (at + row) * stride; });
    }
  }
};

}  // namespace fcl::FCL_TARGET::crf
