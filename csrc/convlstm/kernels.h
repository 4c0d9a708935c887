// The entry points that each instruction set provides.
#pragma once

#include "convlstm/gate_step.h"
#include "convlstm/plan.h"

namespace fcl {

struct Outcome {
  Schedule schedule;
  double exposure;  // The backward pass plans for the same.
};

struct ConvLstmKernels {
  Index lanes;
  Outcome (*forward)(const Layer&, const Results&, Index threads);
  Plan (*backward)(const Layer&, const ResultGradients&, const Gradients&, double exposure,
                   Index threads);
  GateKernels<double, double> float64_gates;
  GateKernels<BFloat16, float> bfloat16_gates;
};

// Those of the instruction set in use.
const ConvLstmKernels& active_convlstm_kernels();

}  // namespace fcl
