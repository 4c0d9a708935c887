// One stage's pointwise function alone, for callers that bring their own convolution. Arrays are
// dense, as (batch, pixels, channels); gate_kernels.py describes each. An absent one is null.
#pragma once

#include "rnn/cells/traits.h"

namespace fcl::rnn {

using BFloat16 = std::uint16_t;  // Its bits.

template <class Wide>
struct GateStep {
  Index batch, pixels, hidden_channels;
  CellOptions options;
  int stage;
  const Wide* parameter;
  Index parameter_stride;  // Between pixels.
  const std::uint8_t* mask;
  const Wide* carry;
};

template <class Narrow, class Wide>
struct ForwardGateStep : GateStep<Wide> {
  const Narrow *from_input, *from_hidden, *hidden;
  const Wide* bias;
  Narrow *new_hidden, *sums;
  Wide* new_carry;
};

template <class Narrow, class Wide>
struct BackwardGateStep : GateStep<Wide> {
  const Narrow *sums, *from_later, *grad_output;
  const Wide *new_carry, *grad_new_hidden, *grad_new_carry;
  Narrow *grad_from_input, *grad_from_hidden;
  Wide *grad_hidden, *grad_carry, *grad_parameter;
};

template <class Narrow, class Wide>
struct GateKernels {
  void (*forward)(const ForwardGateStep<Narrow, Wide>&, Index threads);
  void (*backward)(const BackwardGateStep<Narrow, Wide>&, Index threads);
};

}  // namespace fcl::rnn
