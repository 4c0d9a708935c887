#include "rnn/plan.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "rnn/cost.h"
#include "rnn/winograd.h"

namespace fcl {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// Errors grow by the square root of the axes' error variances. The first bound keeps relative
// errors within 5e-5, and the second, on growth times exposure, hidden values within 2e-4.
constexpr double kMaxErrorGrowth = 130;
constexpr double kMaxExposedError = 1000;

constexpr double kWorthAThread = 40000;      // Several times the cost of starting a parallel loop.
constexpr double kWorthMovingData = 120000;  // And of fetching a call's operands to another core.

constexpr Index kFreshWeightsBytes = 288 << 10;  // To stay in L2 between their making and use.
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

void size_blocks(const Layer& layer, const PlanRequest& request, const Products& products,
                 Plan& plan) {
  const Index rows = layer.batch * plan.tiles;
  Index most_rows = kMaxBlockRows, most_depth = kMaxChunk;
  if (plan.keep_weights) {
    // Reading weights from memory once more costs more than sums that spill from the cache.
    const Index least_rows =
        products.weight_bytes(plan) > kSharedCacheBytes ? kMaxBlockRows / 2 : 1;
    most_rows = std::clamp(kSumsBytes / products.row_bytes(plan), least_rows, most_rows);
  } else {
    const Index depth_bytes =
        (layer.taps + plan.axis[2].points) * kBlockVectors * products.vector_bytes;
    // With few rows, reading the taps takes longest, and short chunks spread that over the
    // products.
    most_depth =
        std::min({most_depth, kFreshWeightsBytes / depth_bytes, std::max<Index>(8 * rows, 32)});
  }
  plan.block_rows = even_part(rows, most_rows, kRegisterRows);
  plan.chunk = even_part(products.depth, most_depth,
                         request.backward ? kBlockVectors * request.lanes : request.lanes);
  if (forced.block_rows) plan.block_rows = forced.block_rows;
  if (forced.chunk) plan.chunk = forced.chunk * kBlockVectors * request.lanes;
}

Index threads_worth(const Layer& layer, double step_cycles, Index most) {
  const double least_cycles = kWorthAThread + kWorthMovingData / layer.steps;
  return Index(std::clamp<double>(step_cycles / least_cycles, 1, most));
}

// With few rows, smaller blocks are the only way to give every thread the same number of products.
void balance_runs(const Layer& layer, const Products& products, Plan& plan) {
  const Index rows = layer.batch * plan.tiles, most_runs = ceil_div(rows, kRegisterRows);
  // While the weights stay in each core's cache, more runs cost little, and spare sharing tiles.
  const bool in_cache = plan.keep_weights && products.weight_bytes(plan) <= 2 * kSumsBytes;
  const Index items_per_run = in_cache ? 1 : products.blocks;
  const auto is_balanced = [&](Index items) {
    return 8 * items >= 7 * ceil_div(items, plan.threads) * plan.threads;
  };
  Index runs = ceil_div(rows, plan.block_rows);
  while (runs < most_runs && !is_balanced(runs * items_per_run)) ++runs;
  plan.block_rows = ceil_div(rows, runs);
}

// Sizes the blocks of a plan whose algorithms are set, shares them out and estimates its time.
void complete(const Layer& layer, const PlanRequest& request, const Products& products,
              Plan& plan) {
  size_blocks(layer, request, products, plan);
  plan.threads = 1;
  plan.cycles = tiled_cycles(layer, request, products, plan);
  plan.threads =
      forced.block_rows ? request.threads : threads_worth(layer, plan.cycles, request.threads);
  if (plan.threads == 1) return;
  if (!forced.block_rows) balance_runs(layer, products, plan);
  plan.cycles = tiled_cycles(layer, request, products, plan);
}

void form_teams_and_waves(const Layer& layer, const PlanRequest& request, const Products& products,
                          Plan& plan) {
  const Index all_rows = layer.batch * plan.tiles;
  const double weight_bytes = double(kGates * layer.hidden_channels) *
                              (layer.hidden_channels + layer.in_channels) * layer.taps *
                              sizeof(float);
  // Teams share the weights, and the threads of one team the tiles: share whichever is less.
  const bool few_tiles = layer.steps * all_rows < kGates * layer.hidden_channels;
  plan.teams =
      (few_tiles && !forced.block_rows) || weight_bytes > kMaxTeamGradientBytes ? 1 : plan.threads;
  while (plan.teams > ceil_div(all_rows, plan.block_rows) || plan.threads % plan.teams != 0)
    --plan.teams;
  const Index rows = ceil_div(all_rows, plan.teams), team_threads = plan.threads / plan.teams;
  if (!forced.block_rows) plan.block_rows = even_part(rows, plan.block_rows, kRegisterRows);

  // A wave gives each thread the same number of products, or so many that the rest is small.
  const double block_cycles = plan.cycles * plan.threads * plan.block_rows / all_rows;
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
          const double most_bytes = layer.frugal ? kMaxFrugalKeptBytes : kMaxKeptBytes;
          if (keep_weights && !forced.weights && products.weight_bytes(plan) > most_bytes) continue;
          plan.keep_weights = keep_weights;
          complete(layer, request, products, plan);
          if (is_forced(plan) != is_forced(best) ? is_forced(plan) : plan.cycles < best.cycles)
            best = plan;
        }
      }
    }
  }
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

bool prefers_narrow(const Layer& layer, const PlanRequest& request, const Schedule& schedule) {
  const bool pads_with_zeros = layer.padding_mode == PaddingMode::kZeros || layer.taps == 1;
  if (!pads_with_zeros || layer.pixels + layer.taps > kMostNarrowPixels) return false;
  if (forced.lanes) return forced.lanes == 2;
  // Compared as if on the same threads, since tiles would repay more of them only by being slower.
  const Index blocks = layer.batch * ceil_div(layer.pixels, kBlockVectors * request.lanes);
  return narrow_cycles(layer, request.lanes) / std::min(schedule.steps.threads, blocks) <
         schedule.cycles;
}

Index narrow_threads(const Layer& layer, Index lanes, Index threads) {
  if (forced.lanes) return threads;
  const Index blocks = layer.batch * ceil_div(layer.pixels, kBlockVectors * lanes);
  return threads_worth(layer, narrow_cycles(layer, lanes), std::min(threads, blocks));
}

void override_plans(const PlanOverride& choices) { forced = choices; }

}  // namespace fcl
