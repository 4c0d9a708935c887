// The entry points that each instruction set provides.
#pragma once

#include "conv/op.h"
#include "rnn/gate_step.h"
#include "rnn/schedule.h"

namespace fcl::rnn {

struct Outcome {
  Schedule schedule;
  conv::Report stages, projection;
  // Forward only:
  Notes notes;
  double restraint;  // How many times longer the plan takes, for strong weights or a long memory.
};

struct Kernels {
  Index lanes;
  Outcome (*forward)(const Layer&, const Results&, const conv::Resources&);
  Outcome (*backward)(const Layer&, const ResultGradients&, const Gradients&,
                      const conv::Resources&);
  GateKernels<double, double> float64_gates;
  GateKernels<BFloat16, float> bfloat16_gates;
};

}  // namespace fcl::rnn
