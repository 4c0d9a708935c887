// What the bindings hand to the recurrent kernels. T is the number of steps, B the batch, C the
// hidden channels and G the cell's gates. Maps and kernels are flattened into pixels and taps.
#pragma once

#include "conv/problem.h"
#include "rnn/cells/traits.h"

namespace fcl::rnn {

// The sources of a convolution.
enum Source { kHidden, kInput };

// All that the plan of a call depends on.
struct Sizes {
  conv::Geometry geometry, input_geometry;
  Index cell, steps, batch, hidden_channels;
  Index in_channels;   // Zero if the input is absent or already convolved.
  Index has_geometry;  // Whether the input's convolution differs from the hidden state's.
  Index has_mask;
  Index save_memory;  // The caller would give some time for it.
};

struct Layer {
  Sizes sizes;
  CellOptions cell;
  bool reverse;

  View<const float, 4> input;                   // (T, B, Cin, the input's pixels)
  View<const float, 4> convolved_input;         // (T, B, G * C, pixels)
  View<const float, 3> weight[conv::kSources];  // (G * C, C or Cin, taps)
  View<const float, 1> bias;                    // (G * C)
  View<const float, 1> channel_parameter;       // (parameters * C)
  View<const float, 3> pixel_parameter;         // (B, parameters * C, pixels), the same for all B
  View<const float, 3> h_0, c_0;                // (B, C, pixels)
  View<const std::uint8_t, 2> mask;             // (T, B)
};

// What the backward pass must know of the forward pass. It follows the saved values.
struct Notes {
  float lanes, pixels_in_lanes, slot_samples;
  float max_growth;
};
constexpr Index kNoteFloats = 16;  // With room to load a whole vector at the last saved value.

struct Results {
  View<float, 4> output;    // (T, B, C, pixels)
  View<float, 3> h_n, c_n;  // (B, C, pixels)
  float* saved;             // T * B * C * pixels times the cell's saved values, or null
};

struct ResultGradients {
  View<const float, 4> output;
  View<const float, 3> h_n, c_n;
  const float* saved;
  Notes notes;
};

// Absent if not wanted.
struct Gradients {
  View<float, 4> input, convolved_input;
  View<float, 3> weight[conv::kSources];  // Contiguous.
  View<float, 1> bias, channel_parameter;
  View<float, 3> pixel_parameter;  // For each sample: the caller sums over them.
  View<float, 3> h_0, c_0;
  // For a caller who finds the weights' gradients later, from these. Masked frames are not written.
  View<float, 4> sums;          // (T, B, G * C, pixels), of the hidden state's convolutions
  View<float, 4> second_input;  // (T, B, C, pixels), the values that the second stage convolved
};

}  // namespace fcl::rnn
