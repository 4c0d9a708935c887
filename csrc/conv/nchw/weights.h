// The weights, in the order of the direct algorithm with pixels in the lanes.
#pragma once

#include "conv/passes.h"

namespace fcl::FCL_TARGET::conv::nchw {

// Calls body(output row, channel, first tap, stride of the taps) on each filter of the arrays that
// are present. The sources' channels are numbered one after the other.
template <class T, class Body>
void for_each_filter(const Problem& problem, const View<T, 3> (&weights)[kSources],
                     const Body& body) {
  const Shape& shape = problem.shape;
  for (int source = 0; source < kSources; ++source) {
    const View<T, 3>& weight = weights[source];
    const Index first_channel = source ? shape.source_channels[0] : 0;
    for (Index row = 0; weight.data && row < shape.channels * shape.parts; ++row) {
      T* const filters = weight.data + (problem.first_row[row % shape.parts] + row / shape.parts) *
                                           weight.stride[0];
      for (Index channel = 0; channel < weight.size[1]; ++channel) {
        body(row, first_channel + channel, filters + channel * weight.stride[1], weight.stride[2]);
      }
    }
  }
}

// The weights as a left operand: (output rows, channels, taps), or with the first two swapped.
struct WeightMatrix {
  WeightMatrix(const Problem& problem, bool backward, WeightCache& cache) {
    const Shape& shape = problem.shape;
    const Index taps = shape.geometry.taps, rows = shape.channels * shape.parts;
    const Index channels = shape.source_channels[0] + shape.source_channels[1];
    stride = spread((backward ? rows : channels) * taps);
    PackingKey key = packing_key(problem, kLanes, backward);
    key.pixels_in_lanes = true;
    PackedWeights& packed = cache.find(key, (backward ? channels : rows) * stride);
    data = packed.data;
    pack_together(packed, 1, 1, [&](Index, Index) {
      for_each_filter(problem, problem.weight,
                      [&](Index row, Index channel, const float* filter, Index step) {
                        float* const to = packed.data + (backward ? channel * stride + row * taps
                                                                  : row * stride + channel * taps);
                        for (Index tap = 0; tap < taps; ++tap) to[tap] = filter[tap * step];
                      });
    });
  }

  const float* data;
  Index stride;
};

}  // namespace fcl::FCL_TARGET::conv::nchw
