// A stage's pointwise function and its derivative, on maps. The time loops call these, and never
// see a cell.
#pragma once

#include "rnn/steps.h"

namespace fcl::FCL_TARGET::rnn {

struct ForwardStage {
  const Group& group;
  Index turn;
  const conv::ChannelValues& bias;
  const Parameter& parameter;
  const Maps* projected;  // x's share of the sums, unless the stage's own convolution includes it.
  Index first_projected;  // The slot there of the group's first.
  const Maps& carry;      // Updated in place.
  const Maps& handed_on;  // From the first stage to the second.
  const Maps& result;     // The new h, or the next stage's input.
  float* saved;
};

struct BackwardStage {
  const Group& group;
  Index turn;
  const float* saved;
  const Parameter& parameter;
  const Maps &first_hidden, &first_carry;
  const Maps* grad_output;  // Only for the last stage.
  const Maps& grad_result;  // Read, and then cleared for the convolution to add to.
  const Maps& grad_carry;   // Updated in place.
  // Written, if present:
  const Maps*
      convolved;  // What the stage convolved. It is rebuilt, since callers may change outputs.
  const Maps& grad_sums;
  const Maps* grad_projected;
  Index first_projected;
  // Added to, if present:
  const conv::ChannelSums *grad_bias, *grad_channel_parameter;
  const Maps* grad_pixel_parameter;
};

using ForwardFunction = void (*)(const ForwardStage&, const conv::Sums&);
using BackwardFunction = void (*)(const BackwardStage&, Index slot, Range positions, Index share);

ForwardFunction forward_function(int cell, int stage, bool is_usual);
BackwardFunction backward_function(int cell, int stage, bool is_usual);

}  // namespace fcl::FCL_TARGET::rnn
