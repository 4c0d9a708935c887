// The plain data that crosses the boundary between the bindings and the kernels.
#pragma once

#include <cstdint>

namespace fcl {

using Index = std::int64_t;

// A strided array; strides count elements. An absent array has null data. It has no member
// functions, because the linker would keep one copy of each for all instruction sets.
template <class T, int Rank>
struct View {
  T* data;
  Index size[Rank];
  Index stride[Rank];
};

}  // namespace fcl
