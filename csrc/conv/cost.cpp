#include "conv/cost.h"

#include <algorithm>

#include "conv/memo.h"

namespace fcl::conv {
namespace {

Costs cost;

Index output_vectors(const Shape& shape, Index lanes) {
  return shape.parts * ceil_div(shape.channels, lanes);
}

// The blocks of the sources that `wanted` names, or of both.
Index source_blocks(const Shape& shape, Index lanes, const Index* wanted = nullptr) {
  Index blocks = 0;
  for (int source = 0; source < kSources; ++source) {
    if (!wanted || wanted[source]) blocks += ceil_div(shape.source_channels[source], lanes);
  }
  return blocks;
}

// The first source is padded to whole vectors if the second follows it.
Index joined_channels(const Shape& shape, Index lanes) {
  const auto [first, second] = shape.source_channels;
  return second ? ceil_div(first, lanes) * lanes + second : first;
}

double packing_cycles(const Shape& shape, const Plan& plan, const Gemms& gemms) {
  const Axis* axes = shape.geometry.axis;
  double terms = axes[kAxes - 1].kernel;
  for (int axis = 0; axis < kAxes - 1; ++axis) {
    terms *=
        plan.axis[axis].points *
        (plan.axis[axis].algorithm == kDirect ? 1 : double(axes[axis].kernel) / axes[axis].stride);
  }
  const double filters = double(gemms.points) * gemms.depth * gemms.vectors / plan.points;
  const double transformed = plan.is_direct ? 0 : plan.points;
  return filters * (shape.geometry.taps * cost.read_tap + terms * cost.combine_tap +
                    transformed * cost.transform_weight);
}

// Packing the weights, and the GEMMs with them.
double gemm_cycles(const Shape& shape, const Request& request, const Plan& plan,
                   const Gemms& gemms) {
  const Index rows = request.slots * plan.tiles, row_blocks = ceil_div(rows, plan.mc);
  const double weights = double(gemms.points) * gemms.depth * gemms.vectors;
  const double store_sum =
      plan.mc * gemms.row_bytes() > kSumsBytes ? cost.spill_sum : cost.store_sum;
  const double kc = std::min(plan.kc_blocks * gemms.block_depth, gemms.depth);
  const double multiply =
      weights * (rows * (cost.multiply_add + store_sum / kc) + row_blocks * cost.load_weight);
  const double pack = packing_cycles(shape, plan, gemms);
  if (!plan.keep_weights) return multiply + row_blocks * pack;

  const double stream =
      weights * cost.stream_from_memory * std::min(gemms.weight_bytes() / kSharedCacheBytes, 1.0);
  // Prefetching hides nine tenths of the shorter of the two.
  const auto [shorter, longer] = std::minmax({multiply, row_blocks * stream});
  return longer + 0.1 * shorter + (pack + stream) / request.weight_uses;
}

double weight_gradient_cycles(const Shape& shape, const Request& request, const Plan& plan) {
  const Index blocks = source_blocks(shape, request.lanes, request.weight_gradient);
  const double channels = std::min(blocks * request.lanes, joined_channels(shape, request.lanes));
  const double rows = request.slots * plan.tiles;
  const double filters = channels * output_vectors(shape, request.lanes);
  const double flushes = std::max(rows / 128, 1.0 / request.runs);
  const double gather = plan.is_direct ? cost.im2col : cost.transform_input;
  return plan.points * (rows * (filters * cost.gradient_multiply_add + blocks * gather) +
                        flushes * filters * cost.transform_weight_gradient);
}

}  // namespace

const Costs& costs() { return cost; }

void set_costs(const Costs& fitted) {
  cost = fitted;
  ++planner_version;
}

Gemms gemms_of(const Shape& shape, const Request& request, const Plan& plan) {
  const Index lanes = request.lanes, outputs = output_vectors(shape, lanes);
  const Index vector_bytes = lanes * sizeof(float);
  if (request.backward) {
    const Index vectors = source_blocks(shape, lanes, request.data_gradient);
    return {plan.points, outputs * lanes, vectors,     ceil_div(vectors, kPanelVectors),
            outputs,     lanes,           vector_bytes};
  }
  const Index folded_taps = plan.is_direct ? plan.points : 1;

  return {plan.points / folded_taps,
          joined_channels(shape, lanes) * folded_taps,
          outputs,
          ceil_div(outputs, panel_vectors(shape, false)),
          source_blocks(shape, lanes),
          lanes * folded_taps,
          vector_bytes};
}

double blocked_cycles(const Shape& shape, const Request& request, const Plan& plan) {
  const Gemms gemms = gemms_of(shape, request, plan);
  const Index rows = request.slots * plan.tiles, row_blocks = ceil_div(rows, plan.mc);
  const Index items = std::max<Index>(row_blocks * gemms.panels, 1);
  const Index outputs = output_vectors(shape, request.lanes);
  const double pixels = double(request.slots) * shape.geometry.output_pixels;
  // The transforms' costs are those of two axes.
  const double points = plan.points * (plan.axis[0].points > 1 && !plan.is_direct ? 1.5 : 1);
  const double per_input = points * (plan.is_direct ? cost.im2col : cost.transform_input);

  double by_item = gemm_cycles(shape, request, plan, gemms), evenly = 0;
  if (request.backward) {
    by_item += rows * (gemms.vectors * per_input + gemms.panels * cost.visit_tile);
    evenly = weight_gradient_cycles(shape, request, plan) +
             rows * outputs * (plan.is_direct ? cost.im2col : points * cost.transform_gradient);
  } else {
    // Threads that share a block of rows each transform its input.
    const bool repeats = row_blocks % plan.threads != 0;
    const double repeat =
        repeats ? std::min(row_blocks + plan.threads - 1, items) / double(row_blocks) : 1;
    by_item += rows * (repeat * (gemms.depth_blocks * per_input + cost.visit_tile) +
                       (plan.is_direct ? 0
                                       : outputs * points * cost.transform_output +
                                             gemms.panels * cost.visit_tile));
  }
  by_item += pixels * outputs * request.epilogue_cycles;
  evenly += request.slots * shape.geometry.input_pixels * cost.change_layout *
            source_blocks(shape, request.lanes);
  for (int source = 0; source < kSources; ++source) {
    by_item += expected_fallback_share(request, plan, source) * rows * plan.threads *
               fallback_tile_cycles(shape, request.lanes, plan, source);
  }
  return by_item * ceil_div(items, plan.threads) / items + evenly / plan.threads;
}

double nchw_cycles(const Shape& shape, const Request& request) {
  const Index pixels = request.layout.slot_samples * shape.geometry.output_pixels;
  const double vectors = double(request.slots) * ceil_div(pixels, request.lanes);
  const double panels = double(request.slots) * ceil_div(pixels, kPanelVectors * request.lanes);
  const double inputs = shape.source_channels[0] + shape.source_channels[1];
  const double outputs = shape.parts * shape.channels;
  const double weights = inputs * outputs * shape.geometry.taps;
  // With a stride or unequal sizes, im2col copies single values.
  const bool gathers = shape.geometry.input_pixels != shape.geometry.output_pixels;
  const double depth = (request.backward ? outputs : inputs) * shape.geometry.taps;
  const double im2col = depth * kPanelVectors * cost.nchw_im2col * (gathers ? request.lanes : 1);
  return vectors * (weights * cost.nchw_multiply_add * (request.backward ? 2 : 1) +
                    outputs * request.epilogue_cycles) +
         panels * (im2col + cost.nchw_visit_panel) +
         weights * cost.nchw_copy_weight / request.weight_uses;
}

double expected_fallback_share(const Request& request, const Plan& plan, int source) {
  const bool is_safe = plan.is_direct || plan.growth <= request.headroom[source];
  return is_safe ? 0 : request.fallback_share[source];
}

double cycles_without_fallbacks(const Shape& shape, Request request, const Plan& plan) {
  std::fill_n(request.fallback_share, kSources, 0);
  return blocked_cycles(shape, request, plan);
}

double fallback_tile_cycles(const Shape& shape, Index lanes, const Plan& plan, int source) {
  const Index channels = shape.source_channels[source];
  const double per_tap =
      channels * cost.multiply_add + ceil_div(channels, lanes) * cost.im2col / kPanelVectors;
  const Index outputs = plan.axis[0].outputs * plan.axis[1].outputs * plan.axis[2].outputs;
  return per_tap * shape.geometry.taps * outputs * output_vectors(shape, lanes) / plan.threads;
}

}  // namespace fcl::conv
