// The GEMM behind every algorithm: sums (rows, one panel) += left (rows, depth) right (depth,
// panel).
#pragma once

#include "conv/plan.h"
#include "simd/prefetch.h"
#include "simd/range.h"

namespace fcl::FCL_TARGET::conv {

using namespace fcl::conv;

constexpr Index kPanelFloats = kPanelVectors * kLanes;
constexpr int kPanelLines = kPanelFloats * sizeof(float) / 64;

// Rounds a stride up to an odd number of cache lines, so that its multiples use every cache set.
constexpr Index spread(Index floats) { return (ceil_div(floats, 16) | 1) * 16; }

struct Gemm {
  const float* left;
  Index left_stride;  // Between its rows, or between its columns if it is stored transposed.
  const float* right;
  Index right_stride;  // It must be kPanelFloats unless `left` is transposed.
  float* sums;
  Index rows, depth, vectors;
  bool accumulate;
  Index sums_stride = kPanelFloats;  // Between its rows.
};

// Between the operands of successive points.
struct PointStrides {
  Index left, right, sums;
};

// Each runs one GEMM at each of `points` points.
void gemm(const Gemm& first, const PointStrides& strides = {}, Index points = 1);
void gemm_transposed(const Gemm& first, const PointStrides& strides, Index points);

// Calls body(count), for a count of 1 to kPanelVectors, as a constant expression.
template <class Body>
FCL_INLINE void with_vectors(Index count, const Body& body) {
  unroll<kPanelVectors>([&](auto fewer) FCL_LAMBDA {
    constexpr int vectors = kPanelVectors - decltype(fewer){};
    if (count == vectors) body(Constant<vectors>{});
  });
}

}  // namespace fcl::FCL_TARGET::conv
