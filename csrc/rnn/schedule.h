// Which convolutions a recurrent pass runs, and how it shares its batch among threads.
//
// Each stage convolves h and x together, unless x is *projected*: convolved on its own, ahead of
// the recurrence, for a *span* of steps at once. That is needed if x has its own geometry or the
// cell keeps it apart. It also pays when a step has few tiles, since x's weights are then read once
// a span.
#pragma once

#include "conv/batching.h"
#include "rnn/problem.h"

namespace fcl::rnn {

struct Demand {
  Index lanes, threads, cached;
  Index backward, input_gradient, weight_gradient[conv::kSources];
  conv::Layout layout;  // Backward only: that of the saved values.
  double max_growth;
};

struct Schedule {
  conv::Batching batching;
  Index span;  // Zero if x is not projected.
  conv::Request stage_request, projection_request;
  Index uses_winograd;
  double cycles;
};

Schedule choose_schedule(const Sizes& sizes, const Demand& demand);

conv::Problem stage_problem(const Layer& layer, int stage, bool projects);
conv::Problem projection_problem(const Layer& layer);

}  // namespace fcl::rnn
