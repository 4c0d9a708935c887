// The plain convolution: the engine with a bias as its only epilogue.
#pragma once

#include "conv/batching.h"
#include "conv/report.h"
#include "conv/weight_cache.h"
#include "runtime/interrupts.h"

namespace fcl::conv {

// What a call runs with. `cached` says that `weights` outlives it.
struct Resources {
  Index threads;
  Workspace& workspace;
  WeightCache& weights;
  bool cached;
  Interrupts& interrupts;
};

struct Convolution {
  Problem problem;  // With one part and the first source.
  Index batch;
  View<const float, 3> input;  // (B, Cin, pixels)
  View<const float, 1> bias;
};

struct ConvolutionGradients {
  View<float, 3> input, weight;
  View<float, 1> bias;
};

struct Schedule {
  Batching batching;
  Request request;
  double cycles;
};

// Of one pass. The gradients that are wanted make it the backward one.
struct Demand {
  Index lanes, threads, batch, cached;
  Index backward, input_gradient, weight_gradient;
  double max_growth;
};
Schedule choose_schedule(const Shape& shape, const Demand& demand);

struct Outcome {
  Batching batching;
  Report report;
};

struct Kernels {
  Index lanes;
  Outcome (*forward)(const Convolution&, const View<float, 3>& output, const Resources&);
  Outcome (*backward)(const Convolution&, const View<const float, 3>& grad_output,
                      const ConvolutionGradients&, const Resources&);
};

}  // namespace fcl::conv
