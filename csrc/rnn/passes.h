// What every pass shares: the order of its steps, and its parallel loops.
#pragma once

#include "rnn/problem.h"
#include "simd/parallel.h"

#if defined(__SSE2__)
#include <xmmintrin.h>
#endif

namespace fcl::FCL_TARGET {

// Passes count the steps in the order in which they run.
inline Index step_at(const Layer& layer, Index turn) {
  return layer.reverse ? layer.steps - 1 - turn : turn;
}

inline bool has_frame(const Layer& layer, Index step, Index sample) {
  const auto& mask = layer.mask;
  return mask.data == nullptr || mask.data[step * mask.stride[0] + sample * mask.stride[1]];
}

constexpr Index kNoStep = -1;

// For each sample with a frame at this turn, finds the step that made the state which it read.
inline void find_previous_steps(const Layer& layer, Index turn, Index* steps) {
  for (Index sample = 0; sample < layer.batch; ++sample) {
    if (!has_frame(layer, step_at(layer, turn), sample)) continue;
    Index earlier = turn - 1;
    while (earlier >= 0 && !has_frame(layer, step_at(layer, earlier), sample)) --earlier;
    steps[sample] = earlier < 0 ? kNoStep : step_at(layer, earlier);
  }
}

template <class Body>
void parallel(Index items, Index threads, const Body& body) {
  parallel_for(items, threads, body);
}

}  // namespace fcl::FCL_TARGET
