// A model of the time that one run of a plan takes.
#pragma once

#include "conv/plan.h"

namespace fcl::conv {

// The sizes of a core's L2 cache that sums may fill, and of the L3 cache that weights may. They are
// what a Zen 3 core leaves free, and later cores have at least as much.
constexpr Index kSumsBytes = 400 << 10;
constexpr double kSharedCacheBytes = 18 << 20;

// The size of the fewest equal parts, each a multiple of `unit` and about `most` at most.
inline Index even_part(Index total, Index most, Index unit = 1) {
  const Index parts = ceil_div(total, most > unit ? most / unit * unit : unit);
  return ceil_div(ceil_div(total, parts), unit) * unit;
}

// Cycles for one vector of each kind of work: name, then the value that bench/fit_costs.py
// fitted on a Zen 3 core with AVX2.
#define FCL_FOR_EACH_COST(X)         \
  X(multiply_add, 0.605)             \
  X(gradient_multiply_add, 0.845)    \
  X(store_sum, 4.64)                 \
  X(spill_sum, 5.81)                 \
  X(load_weight, 1.1)                \
  X(transform_input, 12.6)           \
  X(transform_output, 0.975)         \
  X(transform_gradient, 8.22)        \
  X(im2col, 3.98)                    \
  X(visit_tile, 18.9)                \
  X(read_tap, 6.3)                   \
  X(combine_tap, 1.06)               \
  X(transform_weight, 2.25)          \
  X(transform_weight_gradient, 7.14) \
  X(stream_from_memory, 7.55)        \
  X(change_layout, 10.9)             \
  X(store_output, 15.6)              \
  X(nchw_multiply_add, 0.752)        \
  X(nchw_im2col, 2.52)               \
  X(nchw_visit_panel, 306)           \
  X(nchw_copy_weight, 2.32)

struct Costs {
#define FCL_DEFINE(name, value) double name = value;
  FCL_FOR_EACH_COST(FCL_DEFINE)
#undef FCL_DEFINE
};
const Costs& costs();
void set_costs(const Costs& fitted);

// The GEMMs of a plan in the blocked layout: at each point, (tiles, depth) x (depth, vectors).
struct Gemms {
  Index points, depth, vectors, panels;
  Index depth_blocks, block_depth;
  Index vector_bytes;

  double weight_bytes() const { return double(points) * depth * vectors * vector_bytes; }
  Index row_bytes() const { return points * kPanelVectors * vector_bytes; }
};
Gemms gemms_of(const Shape& shape, const Request& request, const Plan& plan);

// From the run's start to its end, on the plan's threads.
double blocked_cycles(const Shape& shape, const Request& request, const Plan& plan);

// With pixels in the lanes, on one thread.
double nchw_cycles(const Shape& shape, const Request& request);

}  // namespace fcl::conv
