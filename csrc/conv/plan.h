// How a convolution is computed: the algorithm on each axis and the sizes of its GEMMs.
//
// In the blocked layout the output is cut into *tiles*. Each tile is one row of a GEMM at each of
// its Winograd points, with the channels as the depth. The direct algorithm has tiles of one pixel
// and a single GEMM, whose depth is the channels at every tap (im2col).
#pragma once

#include "conv/problem.h"

namespace fcl::conv {

constexpr int kDirect = -1;

// The GEMM's micro-kernel holds MR rows of sums, and its columns come in *panels* of vectors. With
// 32 registers that is 6 x 4 sums, 4 vectors of the right operand and one of the left. With 16 it
// takes a panel in two halves.
constexpr int kMr = 6;
constexpr int kPanelVectors = 4;

// Rows of a weight-gradient GEMM: a multiple of MR and of every vector width.
constexpr int kGradientRows = 48;

// The rounding error of a tile, over that of the direct algorithm, is its *growth*. At this much,
// float32 results are off by about 1e-5 of their size, a fifth of the documented bound.
constexpr double kMaxGrowth = 130;

struct AxisPlan {
  Index algorithm;  // An index into kWinogradSizes, or kDirect.
  Index outputs, points, tiles;
};

struct Plan {
  AxisPlan axis[kAxes];  // On a direct axis, the points are the taps.
  Index points, tiles;   // Products over the axes.
  Index is_direct;       // On every axis.
  double growth;
  Index threads;
  Index keep_weights;  // Packed once, or again just before each use.
  Index kc_blocks;     // KC, the depth of one GEMM, in blocks of channels.
  Index mc;            // The most rows of one GEMM.
  // Backward, each team of threads has its own tiles, buffers and weight gradient, so that little
  // data moves between cores. These rows are those of one team.
  Index teams;
  Index wave_rows;     // Tiles that are transformed before their GEMMs run.
  Index history_rows;  // Tiles that are gathered before the weight gradient takes them in.
  double cycles;       // Of one run.
};

// A *run* is one application of the convolution to a group of slots.
struct Request {
  Layout layout;
  Index lanes, threads;
  Index slots;
  Index runs;         // That these threads make in this call.
  Index weight_uses;  // Runs that packed weights serve, counting other threads and later calls.
  Index backward, data_gradient[kSources], weight_gradient[kSources];
  Index save_memory;
  double epilogue_cycles;  // For each vector of the output.
  double max_growth;
  // Above this growth, that share of a source's tiles would fall back to the direct algorithm.
  double headroom[kSources], fallback_share[kSources];
};

// Chooses by a model of the cost and never by timing, so that results repeat.
Plan choose_plan(const Shape& shape, const Request& request);

// The columns of one panel. Forward, an epilogue may need whole sets of parts.
Index panel_vectors(const Shape& shape, bool backward);

// The direct algorithm with kept weights, for the tiles that cannot follow `plan`.
Plan fallback_plan(const Shape& shape, const Request& request, const Plan& plan);

// The share of a source's tiles that the request expects to fall back under this plan.
double expected_fallback_share(const Request& request, const Plan& plan, int source);

// The parts of a plan's time, for reports: a run in which no tile falls back, and what it adds if
// one does for one source.
double cycles_without_fallbacks(const Shape& shape, Request request, const Plan& plan);
double fallback_tile_cycles(const Shape& shape, Index lanes, const Plan& plan, int source);

// For tests and tuning: restricts the choices of this process. Zero leaves a choice free.
struct Overrides {
  Index outputs[kAxes];
  Index weights;  // 1 packs them at each use, 2 keeps them.
  Index mc, kc_blocks, history_rows;
  Index layout;  // 1 is blocked, 2 has pixels in the lanes.
  Index shards;  // 1 makes all threads cooperate, 2 gives each its own samples.
  Index group, span;
};
const Overrides& overrides();
void set_overrides(const Overrides& choices);

}  // namespace fcl::conv
