// The caller's weight arrays, a square at a time: one row of the output by one block of a source.
#pragma once

#include "conv/blocked/engine.h"
#include "simd/transpose.h"

namespace fcl::FCL_TARGET::conv::blocked {

template <class T>
struct WeightSquare {
  T* data;
  Index outputs, inputs;  // Channels, at most kLanes each.
  const Index* stride;
};

template <class T>
WeightSquare<T> weight_square(const Engine& engine, const View<T, 3> (&weights)[kSources],
                              Index output_row, Index block) {
  const Shape& shape = engine.problem.shape;
  const int source = engine.source_of(block);
  const View<T, 3>& weight = weights[source];
  const Index output = output_row / shape.parts * kLanes;
  const Index input = (block - engine.blocks_of(source).begin) * kLanes;
  const Index row = engine.problem.first_row[output_row % shape.parts] + output;
  return {weight.data + row * weight.stride[0] + input * weight.stride[1],
          min<Index>(kLanes, shape.channels - output), min<Index>(kLanes, weight.size[1] - input),
          weight.stride};
}

inline void prefetch_square(const WeightSquare<const float>& square, Index taps) {
  for (Index output = 0; output < square.outputs; ++output) {
    for (Index offset = 0; offset <= kLanes * taps; offset += 16) {
      prefetch<Cache::kL2>(address_of(square.data, output * square.stride[0] + offset));
    }
  }
}

// Fills one vector of each panel of `to`, (channels, taps, one panel), and returns the number of
// channels. Those are the inputs, with the outputs in the lanes, or the reverse if `backward`.
inline Index read_taps(const WeightSquare<const float>& square, Index taps, bool backward,
                       float* to) {
  const Index output_stride = square.stride[0], input_stride = square.stride[1],
              tap_stride = square.stride[2];
  const auto read = [](const Strip<const float>& strip, float* first, Index step) {
    read_columns(strip, [=](Index column, Floats values)
                            FCL_LAMBDA { store(first + column * step, values); });
  };
  if (backward) {
    for (Index output = 0; output < square.outputs; ++output) {
      read({square.data + output * output_stride, square.inputs, input_stride, taps, tap_stride},
           to + output * taps * kPanelFloats, kPanelFloats);
    }
    return square.outputs;
  }
  if (input_stride == taps && tap_stride == 1) {
    read({square.data, square.outputs, output_stride, square.inputs * taps, 1}, to, kPanelFloats);
    return square.inputs;
  }
  for (Index tap = 0; tap < taps; ++tap) {
    read({square.data + tap * tap_stride, square.outputs, output_stride, square.inputs,
          input_stride},
         to + tap * kPanelFloats, taps * kPanelFloats);
  }
  return square.inputs;
}

}  // namespace fcl::FCL_TARGET::conv::blocked
