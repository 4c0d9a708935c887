// Fading gradients and products of small probabilities become denormal numbers, which many x86
// cores handle a hundred times more slowly than others.
#pragma once

#if defined(__SSE2__)
#include <xmmintrin.h>
#endif

namespace fcl::FCL_TARGET {

// While it lives, this thread treats them as zero, as operands and as results.
class FlushDenormals {
#if defined(__SSE2__)
 public:
  FlushDenormals() { _mm_setcsr(previous_ | kFlushResults | kFlushOperands); }
  ~FlushDenormals() { _mm_setcsr(previous_); }

 private:
  static constexpr unsigned kFlushResults = 0x8000, kFlushOperands = 0x40;
  const unsigned previous_ = _mm_getcsr();
#endif
};

}  // namespace fcl::FCL_TARGET
