// How a call is computed: the algorithm on each axis and the sizes of its blocks.
//
// The map is cut into tiles. Each tile, transformed, is one row of a matrix product at each point,
// with the channels as its depth. A product's columns come in blocks of four vectors.
#pragma once

#include "rnn/problem.h"

namespace fcl {

// The direct product, as an algorithm whose tile is one pixel and whose points are the taps.
constexpr int kDirect = -1;

constexpr int kBlockVectors = kGates;  // So that one block holds all gates of its channels.
constexpr int kRegisterRows = 6;       // Rows of a product that are summed in registers at once.
constexpr int kGradientChunk = 48;     // Input channels a weight-gradient product covers.

struct AxisPlan {
  int algorithm;  // An index into kWinogradSizes, or kDirect.
  Index outputs, points, tiles;
};

struct Plan {
  AxisPlan axis[kAxes];
  Index points, tiles;  // Products over the axes.
  Index threads;
  bool keep_weights;  // Transformed once for the call, or again each time that they are used.
  Index chunk;        // The depth that one product sums over.
  Index block_rows;   // The most tiles in one product: a run.
  // Backward, each team of threads has its own part of the tiles, with its own buffers and weight
  // gradient, so that little data moves between cores. These rows are those of one team.
  Index teams;
  Index wave_rows;     // Tiles that are transformed before their products run.
  Index history_rows;  // Tiles that are gathered before the weight gradient takes them in.
  double exposure_limit;
  double cycles;  // That a step should take.
};

// Rounding errors in a tile are in proportion to the largest sum that any of its values could
// cause, and reach all its pixels. That bound, peak magnitude times weight norm, is the exposure.
struct PlanRequest {
  Index lanes, threads;
  double exposure;
  bool backward, input_gradient, weight_gradient;
};

// Chooses by a model of the cost and never by timing, so that results repeat.
Plan choose_plan(const Layer& layer, const PlanRequest& request);

// A forward pass. With a span of more than one step, x is convolved ahead for that many at once.
struct Schedule {
  Plan steps, ahead;
  Index span;
  double exposure_limit, cycles;
};
Schedule choose_schedule(const Layer& layer, const PlanRequest& request);

// The two layers that such a pass runs. The first has no weight_hh, and a span's frames as a batch.
Layer input_part(const Layer& layer, Index span);
Layer recurrent_part(const Layer& layer);

// The kernels in narrow/ count pixels in 32 bits.
constexpr Index kMostNarrowPixels = 1 << 29;

// Whether they should run the layer, in place of that schedule, and on how many threads.
bool prefers_narrow(const Layer& layer, const PlanRequest& request, const Schedule& schedule);
Index narrow_threads(const Layer& layer, Index lanes, Index threads);

// For tests and tuning: restricts the choice on this process. Zero leaves a choice free.
struct PlanOverride {
  Index outputs[kAxes];
  int weights;  // 1 transforms them at each use, 2 keeps them.
  Index block_rows, chunk, history_rows, span;
  int lanes;  // 1 holds channels in them, 2 pixels where the layer allows it.
};
void override_plans(const PlanOverride& choices);

}  // namespace fcl
