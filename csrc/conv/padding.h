// Where a tap that falls off the map reads instead.
#pragma once

#include "conv/gemm.h"

namespace fcl::FCL_TARGET::conv {

// Stands for a zero. It stays negative in a sum with any pixel's number, and with two of itself.
constexpr Index kOutside = -(Index{1} << 61);

inline Index padded_source(Index position, Index size, PaddingMode mode) {
  if (position >= 0 && position < size) return position;
  switch (mode) {
    case PaddingMode::kReflect:
      return position < 0 ? -position : 2 * (size - 1) - position;
    case PaddingMode::kReplicate:
      return position < 0 ? 0 : size - 1;
    case PaddingMode::kCircular:
      return position < 0 ? position + size : position - size;
    default:
      return kOutside;
  }
}

inline Index tap_source(const Axis& axis, Index output, Index tap, PaddingMode mode) {
  return padded_source(output * axis.stride + tap * axis.dilation - axis.padding, axis.input, mode);
}

}  // namespace fcl::FCL_TARGET::conv
