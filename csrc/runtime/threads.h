// The kernels have no threads of their own: they borrow the host's pool.
#pragma once

#include "runtime/view.h"

namespace fcl {

using RangeFunction = void (*)(Index begin, Index end, void* context);
using ParallelFor = std::int32_t (*)(Index begin, Index end, Index grain, RangeFunction, void*);

// Lends us the pool. Until then, workers run one after another. A pool that only models threads, by
// timing one worker at a time, turns off `work_stealing`, or the first would do all the work.
void set_parallel_for(ParallelFor function, bool work_stealing);
bool steals_work();

// Calls `function` on ranges that cover [0, workers), in parallel where the pool allows. If it
// throws, the first exception is thrown again once all workers have ended.
void run_workers(Index workers, RangeFunction function, void* context);

// Call it in a loop that waits for another thread.
void yield_thread();

// For a few instructions at a time. Zero is unlocked.
struct SpinLock {
  bool is_locked;

  void lock();
  void unlock();
};

}  // namespace fcl
