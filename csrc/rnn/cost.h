// A model of the time that one step of a plan takes.
#pragma once

#include "rnn/plan.h"

namespace fcl {

constexpr double kSharedCacheBytes = 18 << 20;
constexpr Index kSumsBytes = 400 << 10;  // A run's sums should stay in a 512 KB L2 cache.

inline Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

// The sizes of the products, which no algorithm changes.
struct Products {
  Index hidden_planes, planes;
  Index depth, vectors, blocks;
  Index vector_bytes;

  double weight_bytes(const Plan& plan) const {
    return double(plan.points) * depth * vectors * vector_bytes;
  }
  Index row_bytes(const Plan& plan) const { return plan.points * kBlockVectors * vector_bytes; }
};
Products products_of(const Layer& layer, const PlanRequest& request);

// The cycles from the step's start to its end, on the plan's threads.
double tiled_cycles(const Layer& layer, const PlanRequest& request, const Products& products,
                    const Plan& plan);

// Those of a forward step with pixels in the lanes, on one thread.
double narrow_cycles(const Layer& layer, Index lanes);

}  // namespace fcl
