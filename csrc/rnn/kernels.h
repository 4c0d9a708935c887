// The entry points that each instruction set provides.
#pragma once

#include "rnn/gate_step.h"
#include "rnn/plan.h"

namespace fcl {

// In place of an exposure, since the narrow kernels save their values in a layout of their own.
constexpr double kRanNarrow = -1;

struct Outcome {
  Schedule schedule;
  double exposure;  // The backward pass plans for the same.
};

struct ConvLstmKernels {
  Outcome (*forward)(const Layer&, const Results&, Index threads);
  void (*backward)(const Layer&, const ResultGradients&, const Gradients&, double exposure,
                   Index threads);
  GateKernels<double, double> float64_gates;
  GateKernels<BFloat16, float> bfloat16_gates;
};

// Those of the instruction set in use.
const ConvLstmKernels& active_convlstm_kernels();

}  // namespace fcl
