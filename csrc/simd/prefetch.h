// Fetches memory ahead of its use, where the pattern is too scattered for the hardware to see.
#pragma once

#include "simd/vectors.h"

namespace fcl::FCL_TARGET {

enum class Cache { kL2 = 2, kL1 = 3 };

// An integer, since it may lie past the end of a buffer. A prefetch never faults.
template <class T>
FCL_INLINE std::uintptr_t address_of(const T* data, Index offset = 0) {
  return reinterpret_cast<std::uintptr_t>(data) + offset * sizeof(T);
}

template <Cache Level, int Lines = 1>
FCL_INLINE void prefetch(std::uintptr_t address) {
  unroll<Lines>([&](auto line) FCL_LAMBDA {
    __builtin_prefetch(reinterpret_cast<const void*>(address + 64 * line), 0, int(Level));
  });
}

template <class T>
FCL_INLINE void prefetch(const T* values, Index count) {
  for (Index at = 0; at < count; at += 64 / sizeof(T)) prefetch<Cache::kL1>(address_of(values, at));
}

// Walks over memory that will be needed soon.
struct Lookahead {
  std::uintptr_t address;
  Index step;  // In bytes.

  template <Cache Level, int Lines>
  FCL_INLINE void fetch() {
    prefetch<Level, Lines>(address);
    address += step;
  }
};

// Walks over the same place at each point, and no further: fetching what another thread is
// writing would slow that thread down.
class PointsAhead {
 public:
  PointsAhead(std::uintptr_t first, Index stride, Index points)
      : address_(first), step_(stride * sizeof(float)), last_(first + (points - 1) * step_) {}

  template <int Lines>
  FCL_INLINE void fetch() {
    prefetch<Cache::kL1, Lines>(address_);
    address_ = min(address_ + step_, last_);
  }

 private:
  std::uintptr_t address_, step_, last_;
};

}  // namespace fcl::FCL_TARGET
