// What the time loops and the planner know of each cell. Its arithmetic is in a file of its own.
//
// A cell has a *carry*, the state that it updates pixel by pixel, and a hidden state h, which it
// convolves. A step is one or two *stages*: a convolution, then a pointwise function. The first
// stage convolves h, and a second one whatever the first gives it.
#pragma once

#include "runtime/view.h"

namespace fcl::rnn {

constexpr int kMaxGates = 4, kMaxStages = 2, kMaxParameters = 3;

struct CellTraits {
  const char* name;
  const char* gate_names;
  int gates, stages;
  int first_gate[kMaxStages + 1];  // Of each stage, and then the end.
  int parameters;                  // For each channel, or for each channel and pixel.
  int saved;                       // Values for the backward pass. The carry is the last.
  int forget_gate;                 // Negative unless the carry is a sum, in which errors add up.
  bool carries_hidden;             // Whether the carry is h itself, and the only state.
  bool keeps_input_apart;          // Whether it needs the sums over x and over h separately.
};

constexpr CellTraits kCells[] = {
    {"lstm", "ifgo", 4, 1, {0, 4}, 3, 5, 1, false, false},
    {"gru", "rzn", 3, 2, {0, 2, 3}, 0, 4, -1, true, false},
    {"gru_reset_after", "rzn", 3, 1, {0, 3}, 1, 5, -1, true, true},
};
constexpr int kCellCount = sizeof(kCells) / sizeof(CellTraits);

enum class Activation { kSigmoid, kTanh, kRelu, kHardSigmoid, kHardSigmoidKeras2, kIdentity };
constexpr const char* kActivationNames[] = {
    "sigmoid", "tanh", "relu", "hard_sigmoid", "hard_sigmoid_keras2", "identity"};

struct CellOptions {
  int cell;  // An index into kCells.
  Activation activation, gate_activation;
  int position[kMaxGates];  // Of each gate along the caller's G * C axis.
};

}  // namespace fcl::rnn
