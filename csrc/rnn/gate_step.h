// One step of the gates alone, for callers that bring their own convolution. Arrays are dense, as
// (batch, pixels, channels); gate_kernels.py describes each. An absent one is null.
#pragma once

#include "rnn/problem.h"

namespace fcl {

using BFloat16 = std::uint16_t;  // Its bits.

template <class Wide>
struct GateStep {
  Index batch, pixels, hidden_channels;
  GateOptions options;
  const Wide* peephole;
  Index peephole_stride;  // Between pixels.
  const std::uint8_t* mask;
  const Wide* cell;
};

template <class Narrow, class Wide>
struct ForwardGateStep : GateStep<Wide> {
  const Narrow *from_input, *from_hidden, *hidden;
  const Wide* bias;
  Narrow *new_hidden, *gates;
  Wide* new_cell;
};

template <class Narrow, class Wide>
struct BackwardGateStep : GateStep<Wide> {
  const Narrow *gates, *from_later, *grad_output;
  const Wide *new_cell, *grad_new_hidden, *grad_new_cell;
  Narrow* grad_gates;
  Wide *grad_hidden, *grad_cell, *grad_peephole;
};

template <class Narrow, class Wide>
struct GateKernels {
  void (*forward)(const ForwardGateStep<Narrow, Wide>&, Index threads);
  void (*backward)(const BackwardGateStep<Narrow, Wide>&, Index threads);
};

}  // namespace fcl
