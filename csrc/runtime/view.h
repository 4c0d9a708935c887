// The plain data that crosses the boundary between the bindings and the kernels.
#pragma once

#include <cstdint>

#define FCL_INLINE inline __attribute__((always_inline))

namespace fcl {

using Index = std::int64_t;

// Always inlined, so that kernels of any instruction set may call them.
constexpr FCL_INLINE Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr FCL_INLINE Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// A strided array; strides count elements. An absent array has null data. It has no member
// functions, because the linker would keep one copy of each for all instruction sets.
template <class T, int Rank>
struct View {
  T* data;
  Index size[Rank];
  Index stride[Rank];
};

}  // namespace fcl
