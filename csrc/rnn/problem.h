// What the bindings hand to the ConvLSTM kernels. A map always has three axes, the leading ones
// of size 1 for 1-D and 2-D layers, and arrays have them flattened into one axis of pixels.
#pragma once

#include "runtime/view.h"

namespace fcl {

constexpr int kAxes = 3;

// In the order of ACTIVATIONS and PADDING_MODES on the Python side.
enum class Activation { kSigmoid, kTanh, kRelu, kHardSigmoid, kHardSigmoidKeras2, kIdentity };
enum class PaddingMode { kZeros, kReflect, kReplicate, kCircular };

// The kernels' own order of the gates. The saved cell state follows them.
enum Gate { kInputGate, kForgetGate, kCandidate, kOutputGate, kGates };
constexpr int kSavedCell = kGates, kSavedValues = kGates + 1;
// After the saved values: the exposure, and zeros up to the widest vector.
constexpr int kSavedNotes = 16;
constexpr int kPeepholes = 3;

struct GateOptions {
  Activation activation;
  Activation gate_activation;
  int position[kGates];  // Of each gate along the caller's 4C axis.
};

struct Layer {
  Index steps, batch, hidden_channels;
  Index in_channels;  // Zero if the input is absent or already convolved.
  Index map[kAxes], pixels;
  Index kernel[kAxes], taps;
  GateOptions gates;
  PaddingMode padding_mode;
  bool reverse;
  bool frugal;  // The caller would give some time to save memory.

  View<const float, 4> input;            // (T, B, Cin, pixels)
  View<const float, 4> convolved_input;  // (T, B, 4C, pixels)
  View<const float, 3> weight_ih;        // (4C, Cin, taps)
  View<const float, 3> weight_hh;        // (4C, C, taps)
  View<const float, 1> bias;             // (4C)
  View<const float, 2> peephole;         // (3C, pixels)
  View<const float, 3> h_0, c_0;         // (B, C, pixels)
  View<const std::uint8_t, 2> mask;      // (T, B)
};

struct Results {
  View<float, 4> output;    // (T, B, C, pixels)
  View<float, 3> h_n, c_n;  // (B, C, pixels)
  float* saved;             // T * B * C * pixels * kSavedValues, or null
};

struct ResultGradients {
  View<const float, 4> output;
  View<const float, 3> h_n, c_n;
  const float* saved;
};

struct Gradients {
  View<float, 4> input, convolved_input;
  View<float, 3> weight_ih, weight_hh;  // Contiguous.
  View<float, 1> bias;
  View<float, 3> peephole;  // (B, 3C, pixels): the caller sums it to the parameter's shape.
  View<float, 3> h_0, c_0;
};

}  // namespace fcl
