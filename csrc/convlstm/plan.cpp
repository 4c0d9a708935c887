#include "convlstm/plan.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "convlstm/winograd.h"

namespace fcl {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// Errors grow by the square root of the axes' error variances. The first bound keeps relative
// errors within 5e-5, and the second, on growth times exposure, hidden values within 2e-4.
constexpr double kMaxErrorGrowth = 130;
constexpr double kMaxExposedError = 1000;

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
constexpr double kNarrowMultiplyAdd = 0.62, kNarrowUpdateState = 135;
constexpr double kGatherRow = 8, kVisitBlock = 300, kCopyWeight = 2, kReadSingle = 2;
constexpr double kWorthAThread = 40000;  // Several times the cost of starting a parallel loop.

constexpr double kSharedCacheBytes = 18 << 20;
constexpr Index kSumsBytes = 400 << 10;          // A block's sums should stay in a 512 KB L2 cache.
constexpr Index kFreshWeightsBytes = 288 << 10;  // And so should weights between making and use.
constexpr Index kMaxBlockRows = 96;
constexpr Index kMaxChunk = 256;
constexpr double kMaxKeptBytes = 512 << 20, kMaxFrugalKeptBytes = 8 << 20;
constexpr double kMaxTeamGradientBytes = 4 << 20;
constexpr Index kMostRowsToConvolveAhead = 32, kMaxSpanRows = 256;
constexpr double kMaxSpanBytes = 48 << 20;

PlanOverride forced{};

constexpr auto kErrorVariances = [] {
  std::array<double, kWinogradCount> variances{};
  for (int algorithm = 0; algorithm < kWinogradCount; ++algorithm) {
    variances[algorithm] = derive_winograd(kWinogradSizes[algorithm]).error_variance;
  }
  return variances;
}();

Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

// The size of the fewest equal parts, each a multiple of `unit` and about `most` at most.
Index even_part(Index total, Index most, Index unit) {
  const Index parts = ceil_div(total, std::max(most / unit, Index{1}) * unit);
  return ceil_div(ceil_div(total, parts), unit) * unit;
}

struct AxisChoices {
  AxisPlan plans[kWinogradCount + 1];
  int count;
  const AxisPlan* begin() const { return plans; }
  const AxisPlan* end() const { return plans + count; }
};

AxisChoices axis_choices(const Layer& layer, int axis) {
  const Index size = layer.map[axis], taps = layer.kernel[axis];
  AxisChoices choices{{{kDirect, 1, taps, size}}, 1};
  if (forced.outputs[axis] == 1) return choices;
  for (int algorithm = 0; algorithm < kWinogradCount; ++algorithm) {
    const Index outputs = kWinogradSizes[algorithm].outputs;
    if (kWinogradSizes[algorithm].taps != taps) continue;
    const AxisPlan plan{algorithm, outputs, outputs + taps - 1, ceil_div(size, outputs)};
    if (outputs == forced.outputs[axis]) return {{choices.plans[0], plan}, 2};
    // A larger tile only helps if it takes fewer of them, and no more points in all.
    const AxisPlan& smaller = choices.plans[choices.count - 1];
    if (plan.tiles < smaller.tiles && plan.tiles * plan.points <= smaller.tiles * smaller.points)
      choices.plans[choices.count++] = plan;
  }
  return choices;
}

// The sizes of the products, which no algorithm changes.
struct Products {
  Index hidden_planes, planes;
  Index depth, vectors, blocks;
};

Products products_of(const Layer& layer, const PlanRequest& request) {
  const Index hidden = ceil_div(layer.hidden_channels, request.lanes);
  const Index recurrent = layer.weight_hh.data ? hidden : 0;
  const Index planes = recurrent + ceil_div(layer.in_channels, request.lanes);
  if (!request.backward) {
    return {hidden, planes, recurrent * request.lanes + layer.in_channels, kGates * hidden, hidden};
  }
  const Index vectors = request.input_gradient ? planes : hidden;
  return {hidden, planes, kGates * hidden * request.lanes, vectors,
          ceil_div(vectors, kBlockVectors)};
}

// Sets the plan's block sizes and returns the cycles that a step should take on one thread.
double size_blocks(const Layer& layer, const PlanRequest& request, const Products& products,
                   Plan& plan) {
  const Index rows = layer.batch * plan.tiles;
  const Index block_bytes = plan.points * kBlockVectors * request.lanes * Index{sizeof(float)};
  const double entries = double(products.depth) * products.vectors;
  const double weights = plan.points * entries,
               weight_bytes = weights * request.lanes * sizeof(float);
  // Each run of rows makes or reads all the weights again, which can cost more than spilled sums.
  const Index least_rows = !plan.keep_weights                 ? kMaxBlockRows
                           : weight_bytes > kSharedCacheBytes ? kMaxBlockRows / 2
                                                              : 1;
  const Index most_rows = std::max(kSumsBytes / block_bytes, least_rows);
  plan.block_rows = even_part(rows, std::min(most_rows, kMaxBlockRows), kRegisterRows);
  const Index fresh_bytes = block_bytes / plan.points * (layer.taps + plan.axis[2].points);
  // With few rows, reading the taps takes longest, and short chunks spread that over the products.
  const Index most_depth =
      plan.keep_weights ? kMaxChunk
                        : std::min(kFreshWeightsBytes / fresh_bytes, std::max<Index>(8 * rows, 32));
  plan.chunk = even_part(products.depth, std::min(most_depth, kMaxChunk),
                         request.backward ? kBlockVectors * request.lanes : request.lanes);
  if (forced.block_rows) plan.block_rows = forced.block_rows;
  if (forced.chunk) plan.chunk = forced.chunk * kBlockVectors * request.lanes;

  const double points = plan.points, row_blocks = ceil_div(rows, plan.block_rows);
  const double store_sum = plan.block_rows * block_bytes > kSumsBytes ? kSpillSum : kStoreSum;
  double multiply =
      weights * (rows * (kMultiplyAdd + store_sum / plan.chunk) + row_blocks * kLoadWeight);
  double taps_in_lines = layer.kernel[2];
  for (int axis = 0; axis < kAxes - 1; ++axis) {
    taps_in_lines *=
        plan.axis[axis].points * (plan.axis[axis].algorithm == kDirect ? 1 : layer.kernel[axis]);
  }
  double prepare =
      weights * kTransformWeight + entries * (layer.taps * kReadTap + taps_in_lines * kCombineTap);
  if (plan.keep_weights) {
    const double most_bytes = layer.frugal ? kMaxFrugalKeptBytes : kMaxKeptBytes;
    if (weight_bytes > most_bytes && !forced.weights) return kInfinity;
    const double stream =
        weights * kStreamFromMemory * std::min(weight_bytes / kSharedCacheBytes, 1.0);
    // Prefetching hides most of the shorter of the two.
    multiply =
        std::max(multiply, stream * row_blocks) + 0.1 * std::min(multiply, stream * row_blocks);
    prepare = (prepare + stream) / layer.steps;
  } else {
    prepare *= row_blocks;
  }
  const double passes = plan.axis[0].points > 1 ? 1.5 : 1;  // The costs are those of two axes.
  double per_tile =
      products.hidden_planes * (kGates * points * kTransformSums * passes + kVisitTile) +
      products.planes * (points * kTransformData * passes + kVisitTile / 4);
  if (request.weight_gradient) {
    per_tile += points * products.planes * (products.depth * kGradientMultiplyAdd + kTransformData);
    prepare += weights * kTransformWeightGradient * std::max(rows / 128.0, 1.0 / layer.steps);
  }
  const double updates = double(layer.batch) * layer.pixels * products.hidden_planes;
  return multiply + prepare + rows * per_tile +
         updates * (layer.weight_hh.data ? kUpdateState : kPassOnSums);
}

double weight_bytes_of(const Layer& layer) {
  const Index depth = (layer.weight_hh.data ? layer.hidden_channels : 0) + layer.in_channels;
  return double(kGates * layer.hidden_channels) * depth * layer.taps * sizeof(float);
}

// With few rows, smaller blocks are the only way to give every thread the same number of products.
void share_among_threads(const Layer& layer, const PlanRequest& request, const Products& products,
                         Plan& plan) {
  if (forced.block_rows) {
    plan.threads = request.threads;
    return;
  }
  plan.threads = Index(std::clamp<double>(plan.cycles / kWorthAThread, 1, request.threads));
  const Index rows = layer.batch * plan.tiles, most_runs = ceil_div(rows, kRegisterRows);
  // While the weights stay in each core's cache, more runs cost little, and spare sharing tiles.
  const bool in_cache =
      plan.keep_weights && weight_bytes_of(layer) * plan.points / layer.taps <= 2 * kSumsBytes;
  const Index items_per_run = in_cache ? 1 : products.blocks;
  const auto is_balanced = [&](Index items) {
    return 8 * items >= 7 * ceil_div(items, plan.threads) * plan.threads;
  };
  Index runs = ceil_div(rows, plan.block_rows);
  while (runs < most_runs && !is_balanced(runs * items_per_run)) ++runs;
  plan.block_rows = ceil_div(rows, runs);
}

void form_teams_and_waves(const Layer& layer, const PlanRequest& request, const Products& products,
                          Plan& plan) {
  const Index all_rows = layer.batch * plan.tiles;
  const double weight_bytes = weight_bytes_of(layer);
  // Teams share the weights, and the threads of one team the tiles: share whichever is less.
  const bool few_tiles = layer.steps * all_rows < kGates * layer.hidden_channels;
  plan.teams =
      (few_tiles && !forced.block_rows) || weight_bytes > kMaxTeamGradientBytes ? 1 : plan.threads;
  while (plan.teams > ceil_div(all_rows, plan.block_rows) || plan.threads % plan.teams != 0)
    --plan.teams;
  const Index rows = ceil_div(all_rows, plan.teams), team_threads = plan.threads / plan.teams;
  if (!forced.block_rows) plan.block_rows = even_part(rows, plan.block_rows, kRegisterRows);

  // A wave gives each thread the same number of products, or so many that the rest is small.
  const double block_cycles = plan.cycles * plan.block_rows / all_rows;
  Index wave_blocks = Index(std::ceil(2 * kWorthAThread * team_threads / block_cycles));
  while (wave_blocks * products.blocks % team_threads != 0 &&
         wave_blocks * products.blocks < 8 * team_threads) {
    ++wave_blocks;
  }
  if (forced.block_rows) wave_blocks = 2;
  plan.wave_rows = std::min(rows, wave_blocks * plan.block_rows);

  // Transforming the weight gradient back costs as much as a few rows do, and as much as a few
  // dozen once it has outgrown the cache or has a value for each point.
  Index wanted = weight_bytes > 0.7 * kSharedCacheBytes || plan.points == layer.taps ? 256 : 96;
  if (layer.frugal) wanted /= 4;
  if (forced.history_rows) wanted = forced.history_rows;
  if (!request.weight_gradient) wanted = 1;
  plan.history_rows =
      std::min(ceil_div(wanted, plan.wave_rows) * plan.wave_rows, layer.steps * rows);
}

// What a forward step should take with pixels in the lanes.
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

bool is_forced(const Plan& plan) {
  for (int axis = 0; axis < kAxes; ++axis) {
    if (forced.outputs[axis] && plan.axis[axis].outputs != forced.outputs[axis]) return false;
  }
  return forced.outputs[kAxes - 1] != 0;
}

}  // namespace

Plan choose_plan(const Layer& layer, const PlanRequest& request) {
  const Products products = products_of(layer, request);
  const AxisChoices choices[kAxes] = {axis_choices(layer, 0), axis_choices(layer, 1),
                                      axis_choices(layer, 2)};
  Plan best{};
  best.cycles = kInfinity;
  for (const AxisPlan& depth : choices[0]) {
    for (const AxisPlan& height : choices[1]) {
      for (const AxisPlan& width : choices[2]) {
        Plan plan{};
        plan.points = plan.tiles = 1;
        double variance = 1;
        int axis = 0;
        for (const AxisPlan& choice : {depth, height, width}) {
          plan.axis[axis++] = choice;
          plan.points *= choice.points;
          plan.tiles *= choice.tiles;
          if (choice.algorithm != kDirect) variance *= kErrorVariances[choice.algorithm];
        }
        const double growth = std::sqrt(variance);
        plan.exposure_limit = variance == 1 ? kInfinity : kMaxExposedError / growth;
        if (growth > kMaxErrorGrowth || request.exposure > plan.exposure_limit) continue;
        for (const bool keep_weights : {false, true}) {
          if (forced.weights && forced.weights != 1 + keep_weights) continue;
          plan.keep_weights = keep_weights;
          plan.cycles = size_blocks(layer, request, products, plan);
          if (is_forced(plan) != is_forced(best) ? is_forced(plan) : plan.cycles < best.cycles)
            best = plan;
        }
      }
    }
  }
  share_among_threads(layer, request, products, best);
  if (request.backward) form_teams_and_waves(layer, request, products, best);
  return best;
}

Layer input_part(const Layer& layer, Index span) {
  Layer part = layer;
  part.steps = ceil_div(layer.steps, span);
  part.batch = span * layer.batch;
  part.weight_hh = {};
  part.peephole = {};
  return part;
}

Layer recurrent_part(const Layer& layer) {
  Layer part = layer;
  part.in_channels = 0;
  part.input = {};
  return part;
}

Schedule choose_schedule(const Layer& layer, const PlanRequest& request) {
  const Plan joint = choose_plan(layer, request);
  const Schedule together{joint, {}, 1, joint.exposure_limit, joint.cycles};
  const Index rows = layer.batch * joint.tiles;
  if (layer.in_channels == 0 || layer.steps == 1 ||
      (rows > kMostRowsToConvolveAhead && !forced.span))
    return together;

  const double step_bytes = double(layer.batch) * layer.pixels *
                            (kGates * layer.hidden_channels + layer.in_channels) * sizeof(float);
  const double most_steps = (layer.frugal ? kMaxFrugalKeptBytes : kMaxSpanBytes) / step_bytes;
  const Index span =
      forced.span ? forced.span
                  : even_part(layer.steps, std::min(Index(most_steps), kMaxSpanRows / rows), 1);
  if (span == 1) return together;
  const Plan steps = choose_plan(recurrent_part(layer), request);
  const Plan ahead = choose_plan(input_part(layer, span), request);
  const double cycles = steps.cycles + ahead.cycles / span;
  if (cycles >= joint.cycles && !forced.span) return together;
  return {steps, ahead, span, std::min(steps.exposure_limit, ahead.exposure_limit), cycles};
}

bool prefers_narrow(const Layer& layer, Index lanes, const Schedule& schedule) {
  const bool pads_with_zeros = layer.padding_mode == PaddingMode::kZeros || layer.taps == 1;
  if (!pads_with_zeros || layer.pixels + layer.taps > kMostNarrowPixels) return false;
  if (forced.lanes) return forced.lanes == 2;
  return narrow_cycles(layer, lanes) < schedule.cycles;
}

Index narrow_threads(const Layer& layer, Index lanes, Index threads) {
  if (forced.lanes) return threads;
  const double blocks = layer.batch * ceil_div(layer.pixels, kBlockVectors * lanes);
  return Index(std::clamp<double>(std::min(narrow_cycles(layer, lanes) / kWorthAThread, blocks), 1,
                                  threads));
}

void override_plans(const PlanOverride& choices) { forced = choices; }

}  // namespace fcl
