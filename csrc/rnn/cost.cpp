#include "rnn/cost.h"

#include <algorithm>

namespace fcl {
namespace {

// Cycles for one vector, fitted to the times of every plan on random shapes on a Zen 3 core.
constexpr double kMultiplyAdd = 0.58;
constexpr double kGradientMultiplyAdd = 0.65;
constexpr double kStoreSum = 3.2;
constexpr double kSpillSum = 5.5;
constexpr double kLoadWeight = 1;
constexpr double kTransformData = 7.1;
constexpr double kTransformSums = 0.8;
constexpr double kReadTap = 5.7;
constexpr double kCombineTap = 0.95;
constexpr double kTransformWeight = 2;
constexpr double kTransformWeightGradient = 7;
constexpr double kStreamFromMemory = 6.9;
constexpr double kVisitTile = 15;
constexpr double kUpdateState = 100;
constexpr double kPassOnSums = 80;

// With pixels in the lanes.
constexpr double kNarrowMultiplyAdd = 0.67;
constexpr double kNarrowUpdateState = 135;
constexpr double kGatherRow = 8;
constexpr double kReadSingle = 2;
constexpr double kVisitBlock = 300;
constexpr double kCopyWeight = 2;

// Making the transformed weights, and the products with them.
double product_cycles(const Layer& layer, const Products& products, const Plan& plan) {
  const Index rows = layer.batch * plan.tiles, runs = ceil_div(rows, plan.block_rows);
  const double entries = double(products.depth) * products.vectors, weights = plan.points * entries;
  const double store_sum =
      plan.block_rows * products.row_bytes(plan) > kSumsBytes ? kSpillSum : kStoreSum;
  const double multiply =
      weights * (rows * (kMultiplyAdd + store_sum / std::min(plan.chunk, products.depth)) +
                 runs * kLoadWeight);

  double taps_in_lines = layer.kernel[2];
  for (int axis = 0; axis < kAxes - 1; ++axis) {
    taps_in_lines *=
        plan.axis[axis].points * (plan.axis[axis].algorithm == kDirect ? 1 : layer.kernel[axis]);
  }
  const double prepare =
      weights * kTransformWeight + entries * (layer.taps * kReadTap + taps_in_lines * kCombineTap);
  if (!plan.keep_weights) return multiply + runs * prepare;

  const double stream =
      weights * kStreamFromMemory * std::min(products.weight_bytes(plan) / kSharedCacheBytes, 1.0);
  // Prefetching hides most of the shorter of the two.
  return std::max(multiply, runs * stream) + 0.1 * std::min(multiply, runs * stream) +
         (prepare + stream) / layer.steps;
}

double weight_gradient_cycles(const Layer& layer, const Products& products, const Plan& plan) {
  const double rows = layer.batch * plan.tiles;
  const double per_plane = rows * (products.depth * kGradientMultiplyAdd + kTransformData);
  const double flushes = std::max(rows / 128, 1.0 / layer.steps);
  return plan.points * (products.planes * per_plane +
                        flushes * products.depth * products.vectors * kTransformWeightGradient);
}

}  // namespace

Products products_of(const Layer& layer, const PlanRequest& request) {
  const Index hidden = ceil_div(layer.hidden_channels, request.lanes);
  const Index recurrent = layer.weight_hh.data ? hidden : 0;
  const Index planes = recurrent + ceil_div(layer.in_channels, request.lanes);
  const Index vector_bytes = request.lanes * sizeof(float);
  if (!request.backward) {
    return {hidden,          planes, recurrent * request.lanes + layer.in_channels,
            kGates * hidden, hidden, vector_bytes};
  }
  const Index vectors = request.input_gradient ? planes : hidden;
  return {hidden,
          planes,
          kGates * hidden * request.lanes,
          vectors,
          ceil_div(vectors, kBlockVectors),
          vector_bytes};
}

double tiled_cycles(const Layer& layer, const PlanRequest& request, const Products& products,
                    const Plan& plan) {
  const Index rows = layer.batch * plan.tiles, runs = ceil_div(rows, plan.block_rows);
  const Index items = runs * products.blocks;
  const double passes = plan.axis[0].points > 1 ? 1.5 : 1;  // The costs are those of two axes.
  const double points = plan.points * passes;
  // Forward, threads that share a run each transform its frame.
  const bool repeats = !request.backward && runs % plan.threads != 0;
  const double frames = repeats ? std::min(runs + plan.threads - 1, items) / double(runs) : 1;
  const double per_tile = products.hidden_planes * (kGates * points * kTransformSums + kVisitTile) +
                          frames * products.planes * (points * kTransformData + kVisitTile / 4);
  const double updates = double(layer.batch) * layer.pixels * products.hidden_planes;
  const double work = product_cycles(layer, products, plan) + rows * per_tile +
                      updates * (layer.weight_hh.data ? kUpdateState : kPassOnSums);
  const double shared_evenly =
      request.weight_gradient ? weight_gradient_cycles(layer, products, plan) : 0;
  return work * ceil_div(items, plan.threads) / items + shared_evenly / plan.threads;
}

double narrow_cycles(const Layer& layer, Index lanes) {
  const double vectors = double(layer.batch) * ceil_div(layer.pixels, lanes);
  const double blocks = double(layer.batch) * ceil_div(layer.pixels, kBlockVectors * lanes);
  // Both kinds of kernel skip h while it is zero, which saves these about twice as much.
  const double steps_with_hidden = layer.h_0.data ? 1 : 1 - 0.5 / layer.steps;
  const double depth = (layer.hidden_channels * steps_with_hidden + layer.in_channels) * layer.taps;
  const double weights = depth * kGates * layer.hidden_channels;
  const bool has_gaps = layer.input.data && layer.input.stride[3] != 1;
  const double single_reads = has_gaps ? double(layer.in_channels) * layer.taps * lanes : 0;
  return vectors * (single_reads * kReadSingle + weights * kNarrowMultiplyAdd +
                    layer.hidden_channels * kNarrowUpdateState) +
         blocks * (depth * kGatherRow + kVisitBlock) + weights * kCopyWeight / layer.steps;
}

}  // namespace fcl
