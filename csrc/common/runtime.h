// Services compiled once for all instruction sets: the choice of target, and threads.
#pragma once

#include "common/view.h"

// Applies X to the name of every target in this build, from the least to the most preferred.
#if defined(FCL_HAS_AVX512_EMULATED)
#define FCL_FOR_EACH_TARGET(X) X(avx512_emulated) X(baseline) X(avx2) X(avx512)
#elif defined(FCL_HAS_AVX512)
#define FCL_FOR_EACH_TARGET(X) X(baseline) X(avx2) X(avx512)
#else
#define FCL_FOR_EACH_TARGET(X) X(baseline)
#endif

namespace fcl {

// Targets are numbered in the order of FCL_FOR_EACH_TARGET.
int target_count();
const char* target_name(int target);
bool target_runs_here(int target);
int active_target();
void set_active_target(int target);

// Whether the CPU has Intel's AMX for bfloat16.
bool has_bfloat16_matrix_unit();

using RangeFunction = void (*)(Index begin, Index end, void* context);
using ParallelFor = std::int32_t (*)(Index begin, Index end, Index grain, RangeFunction, void*);

// Lends us the host's thread pool. Until then, workers run one after another.
void set_parallel_for(ParallelFor function);

// Calls `function` on ranges that cover [0, workers), in parallel where the pool allows.
void run_workers(Index workers, RangeFunction function, void* context);

}  // namespace fcl
