// Half-open ranges of indices. Include it only from a kernels.cpp.
#pragma once

#include "runtime/view.h"

namespace fcl::FCL_TARGET {

struct Range {
  Index begin, end;
  Index size() const { return end - begin; }
};

// No part is larger than the last.
inline Range nth_part(Range whole, Index part, Index parts) {
  return {whole.begin + whole.size() * part / parts,
          whole.begin + whole.size() * (part + 1) / parts};
}

}  // namespace fcl::FCL_TARGET
