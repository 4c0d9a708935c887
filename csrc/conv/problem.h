// What a convolution computes. It has three axes; the leading ones have size 1 in 1-D and 2-D.
// Arrays have those axes flattened into one axis of pixels, or of taps.
//
// The structs here and in plan.h have 8-byte fields only, so that their bytes can be compared.
#pragma once

#include "runtime/view.h"

namespace fcl::conv {

constexpr int kAxes = 3;
constexpr int kSources = 2;
constexpr int kMaxParts = 4;

enum class PaddingMode : Index { kZeros, kReflect, kReplicate, kCircular };

// Tap t of output o reads the input at o * stride + t * dilation - padding.
struct Axis {
  Index input, output, kernel, stride, dilation, padding;
  Index first_tap;  // Of the caller's kernel, if this one is cropped from it.
};

struct Geometry {
  Axis axis[kAxes];
  PaddingMode padding_mode;
  Index input_pixels, output_pixels, taps;
};

// The input is one or two *sources*, joined along the channels, each with weights of its own.
// The output is one or more *parts* of equally many channels, which come from any rows of those.
struct Shape {
  Geometry geometry;
  Index source_channels[kSources];  // Zero for an absent source.
  Index channels, parts;
  Index parts_together;  // Whether an epilogue needs all the parts of a channel at once.
};

struct Problem {
  Shape shape;
  Index first_row[kMaxParts];
  View<const float, 3> weight[kSources];  // (rows, channels of the source, taps)
};

// What the lanes of a vector hold. Usually it is a block of channels, as in oneDNN's blocked layout
// NCHWc. With few channels that would leave most lanes empty, so it is pixels, as in NCHW.
struct Layout {
  Index pixels_in_lanes;
  // The batch is stored in *slots* of this many samples. More than one only with pixels in the
  // lanes, where tiny maps are laid end to end to fill them.
  Index slot_samples;
};

}  // namespace fcl::conv
