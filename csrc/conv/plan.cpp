#include "conv/plan.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "conv/cost.h"
#include "conv/memo.h"
#include "conv/winograd/matrices.h"

namespace fcl::conv {
namespace {

// In cycles. Starting a parallel loop takes up to 10,000, and fetching a call's operands to another
// core about 30,000, so a thread must have four times as much to do.
constexpr double kWorthAThread = 40000, kWorthMovingData = 120000;

// Weights that are packed just before their use share L2 with a few rows of sums.
constexpr Index kFreshWeightsBytes = 288 << 10;
// Past these, longer GEMMs gain under 1%: each weight is loaded, and each sum stored, that rarely.
constexpr Index kMaxMc = 96, kMaxKc = 256;
// Limits on memory that buys speed, as docs/cpu-kernels.md states them.
constexpr double kMaxKeptBytes = 512 << 20, kMaxKeptBytesWhenSaving = 8 << 20;
constexpr double kMaxTeamGradientBytes = 4 << 20;

Overrides forced{};

constexpr auto kErrorVariances = [] {
  std::array<double, kWinogradCount> variances{};
  for (int algorithm = 0; algorithm < kWinogradCount; ++algorithm) {
    variances[algorithm] = derive_winograd(kWinogradSizes[algorithm]).error_variance;
  }
  return variances;
}();

AxisPlan direct_axis(const Axis& axis) { return {kDirect, 1, axis.kernel, axis.output}; }

struct AxisChoices {
  AxisPlan plans[kWinogradCount + 1];
  int count;
  const AxisPlan* begin() const { return plans; }
  const AxisPlan* end() const { return plans + count; }
};

AxisChoices axis_choices(const Axis& axis, Index forced_outputs) {
  AxisChoices choices{{direct_axis(axis)}, 1};
  if (forced_outputs == 1 || (axis.stride > 1 && axis.dilation > 1)) return choices;
  // A dilated convolution is an ordinary one on each of `dilation` interleaved grids.
  const Index length = axis.output / axis.dilation, longer_grids = axis.output % axis.dilation;
  for (int algorithm = 0; algorithm < kWinogradCount; ++algorithm) {
    const auto [outputs, taps, stride] = kWinogradSizes[algorithm];
    if (taps != axis.kernel || stride != axis.stride) continue;
    const Index tiles = longer_grids * ceil_div(length + 1, outputs) +
                        (axis.dilation - longer_grids) * ceil_div(length, outputs);
    const AxisPlan plan{algorithm, outputs, kWinogradSizes[algorithm].points(), tiles};
    if (outputs == forced_outputs) return {{choices.plans[0], plan}, 2};
    // A larger tile only helps if it takes fewer of them, and no more points in all.
    const AxisPlan& smaller = choices.plans[choices.count - 1];
    if (plan.tiles < smaller.tiles && plan.tiles * plan.points <= smaller.tiles * smaller.points) {
      choices.plans[choices.count++] = plan;
    }
  }
  return choices;
}

Plan plan_with(std::initializer_list<AxisPlan> axes) {
  Plan plan{};
  plan.points = plan.tiles = plan.is_direct = plan.threads = plan.teams = 1;
  std::copy(axes.begin(), axes.end(), plan.axis);
  double variance = 1;
  for (const AxisPlan& axis : axes) {
    plan.points *= axis.points;
    plan.tiles *= axis.tiles;
    if (axis.algorithm == kDirect) continue;
    plan.is_direct = false;
    variance *= kErrorVariances[axis.algorithm];
  }
  plan.growth = std::sqrt(variance);
  return plan;
}

Plan direct_plan(const Shape& shape) {
  const Axis* axes = shape.geometry.axis;
  return plan_with({direct_axis(axes[0]), direct_axis(axes[1]), direct_axis(axes[2])});
}

void size_gemms(const Shape& shape, const Request& request, const Gemms& gemms, Plan& plan) {
  const Index rows = request.slots * plan.tiles;
  Index most_rows = kMaxMc, most_depth = kMaxKc;
  if (plan.keep_weights) {
    // Reading weights from memory once more costs more than sums that spill from the cache.
    const Index least_rows = gemms.weight_bytes() > kSharedCacheBytes ? kMaxMc / 2 : 1;
    most_rows = std::clamp(kSumsBytes / gemms.row_bytes(), least_rows, most_rows);
  } else {
    const Index depth_bytes =
        (shape.geometry.taps + plan.axis[2].points) * kPanelVectors * gemms.vector_bytes;
    // With few rows, reading the taps takes longest, and a short KC spreads that over the GEMMs.
    most_depth =
        std::min({most_depth, kFreshWeightsBytes / depth_bytes, std::max<Index>(8 * rows, 32)});
  }
  // The backward pass writes its left operand a panel at a time.
  const Index unit = request.backward ? kPanelVectors : 1;
  plan.mc = forced.mc ? forced.mc : even_part(rows, most_rows, kMr);
  plan.kc_blocks = forced.kc_blocks
                       ? forced.kc_blocks * unit
                       : even_part(gemms.depth_blocks, most_depth / gemms.block_depth, unit);
}

Index threads_worth(const Request& request, double cycles, Index most) {
  if (forced.mc || forced.shards) return most;
  return Index(
      std::clamp<double>(cycles / (kWorthAThread + kWorthMovingData / request.runs), 1, most));
}

// With few rows, a smaller MC is the only way to give every thread the same number of GEMMs.
void balance_rows(const Request& request, const Gemms& gemms, Plan& plan) {
  const Index rows = request.slots * plan.tiles, most_blocks = ceil_div(rows, kMr);
  // While the weights stay in each core's cache, it is best that no two threads share a tile.
  const bool in_cache = plan.keep_weights && gemms.weight_bytes() <= 2 * kSumsBytes;
  const Index items_per_block = in_cache ? 1 : std::max<Index>(gemms.panels, 1);
  const auto is_balanced = [&](Index items) {
    return 8 * items >= 7 * ceil_div(items, plan.threads) * plan.threads;
  };
  Index row_blocks = ceil_div(rows, plan.mc);
  while (row_blocks < most_blocks && !is_balanced(row_blocks * items_per_block)) ++row_blocks;
  plan.mc = ceil_div(rows, row_blocks);
}

// Sizes the GEMMs of a plan whose algorithms are set, shares them out and estimates its time.
void complete(const Shape& shape, const Request& request, const Gemms& gemms, Plan& plan) {
  size_gemms(shape, request, gemms, plan);
  plan.threads = 1;
  plan.cycles = blocked_cycles(shape, request, plan);
  plan.threads = threads_worth(request, plan.cycles, request.threads);
  if (plan.threads == 1) return;
  if (!forced.mc) balance_rows(request, gemms, plan);
  plan.cycles = blocked_cycles(shape, request, plan);
}

void form_teams_and_waves(const Shape& shape, const Request& request, Plan& plan) {
  const Index all_rows = request.slots * plan.tiles, outputs = shape.parts * shape.channels;
  const Index inputs = shape.source_channels[0] + shape.source_channels[1];
  const double weight_bytes = double(outputs) * inputs * shape.geometry.taps * sizeof(float);
  // Teams share the weights, and the threads of one team the tiles: share whichever is less.
  const bool few_tiles = request.runs * all_rows < outputs;
  plan.teams = (few_tiles && !forced.mc) || weight_bytes > kMaxTeamGradientBytes ? 1 : plan.threads;
  while (plan.teams > ceil_div(all_rows, plan.mc) || plan.threads % plan.teams != 0) --plan.teams;
  const Index rows = ceil_div(all_rows, plan.teams), team_threads = plan.threads / plan.teams;
  if (!forced.mc) plan.mc = even_part(rows, round_up(plan.mc, kMr), kMr);

  // A wave gives each thread the same number of GEMMs, or so many that the rest is small.
  const Index panels = std::max<Index>(gemms_of(shape, request, plan).panels, 1);
  const double block_cycles = plan.cycles * plan.threads * plan.mc / all_rows;
  Index wave_blocks = Index(std::ceil(2 * kWorthAThread * team_threads / block_cycles));
  while (wave_blocks * panels % team_threads != 0 && wave_blocks * panels < 8 * team_threads) {
    ++wave_blocks;
  }
  if (forced.mc) wave_blocks = 2;
  plan.wave_rows = std::min(rows, wave_blocks * plan.mc);

  // Adding to the weight gradient costs as much as a few rows do, and as much as a few dozen once
  // it has outgrown the cache or has a value for each point.
  Index wanted = weight_bytes > kSharedCacheBytes || plan.is_direct ? 256 : 96;
  if (request.save_memory) wanted /= 4;
  if (forced.history_rows) wanted = forced.history_rows;
  if (!request.weight_gradient[0] && !request.weight_gradient[1]) wanted = 1;
  plan.history_rows =
      std::min(ceil_div(wanted, plan.wave_rows) * plan.wave_rows, request.runs * rows);
}

bool is_forced(const Plan& plan) {
  for (int axis = 0; axis < kAxes; ++axis) {
    if (forced.outputs[axis] && plan.axis[axis].outputs != forced.outputs[axis]) return false;
  }
  return forced.outputs[kAxes - 1] != 0;
}

Plan choose_blocked_plan(const Shape& shape, const Request& request) {
  const auto choices = [&](int axis) {
    return axis_choices(shape.geometry.axis[axis], forced.outputs[axis]);
  };
  const AxisChoices depths = choices(0), heights = choices(1), widths = choices(2);
  const double most_bytes = request.save_memory ? kMaxKeptBytesWhenSaving : kMaxKeptBytes;
  Plan best{};
  best.cycles = std::numeric_limits<double>::infinity();
  for (const AxisPlan& depth : depths) {
    for (const AxisPlan& height : heights) {
      for (const AxisPlan& width : widths) {
        Plan plan = plan_with({depth, height, width});
        if (!plan.is_direct && plan.growth > request.max_growth) continue;
        const Gemms gemms = gemms_of(shape, request, plan);
        for (const bool keep : {false, true}) {
          if (forced.weights ? forced.weights != 1 + keep
                             : keep && gemms.weight_bytes() > most_bytes)
            continue;
          plan.keep_weights = keep;
          complete(shape, request, gemms, plan);
          if (is_forced(plan) != is_forced(best) ? is_forced(plan) : plan.cycles < best.cycles) {
            best = plan;
          }
        }
      }
    }
  }
  if (request.backward) form_teams_and_waves(shape, request, best);
  return best;
}

Plan choose_nchw_plan(const Shape& shape, const Request& request) {
  Plan plan = direct_plan(shape);
  const Index pixels = request.layout.slot_samples * shape.geometry.output_pixels;
  const Index panels = request.slots * ceil_div(pixels, kPanelVectors * request.lanes);
  const double cycles = nchw_cycles(shape, request);
  plan.keep_weights = true;
  plan.threads = threads_worth(request, cycles, std::min(request.threads, panels));
  plan.cycles = cycles * ceil_div(panels, plan.threads) / panels;
  return plan;
}

}  // namespace

Plan choose_plan(const Shape& shape, const Request& request) {
  if (request.layout.pixels_in_lanes) return choose_nchw_plan(shape, request);
  return memoised(std::pair(shape, request), [&] { return choose_blocked_plan(shape, request); });
}

Index panel_vectors(const Shape& shape, bool backward) {
  return shape.parts_together && !backward ? kPanelVectors / shape.parts * shape.parts
                                           : kPanelVectors;
}

Plan fallback_plan(const Shape& shape, const Request& request, const Plan& plan) {
  Plan direct = direct_plan(shape);
  Request alike = request;
  alike.threads = plan.threads;
  direct.keep_weights = true;
  complete(shape, alike, gemms_of(shape, alike, direct), direct);
  if (request.backward) form_teams_and_waves(shape, alike, direct);
  return direct;
}

const Overrides& overrides() { return forced; }

void set_overrides(const Overrides& choices) {
  forced = choices;
  ++planner_version;
}

}  // namespace fcl::conv
