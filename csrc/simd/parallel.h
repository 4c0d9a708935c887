// Parallel loops for kernels. Include it only from a kernels.cpp.
#pragma once

#include "runtime/threads.h"
#include "simd/denormals.h"

namespace fcl::FCL_TARGET {

// Calls body(item, worker) once for each item in [0, items), with worker < threads.
// Each worker starts on its own part of the range, so that loops which order their items alike
// find their data in its cache, and then helps the others. So a result must not depend on `worker`,
// which only selects scratch memory. Denormal numbers count as zero in it.
template <class Body>
void parallel_for(Index items, Index threads, const Body& body) {
  if (items == 0) return;
  constexpr Index kMaxQueues = 64;
  struct alignas(64) Queue {
    Index next, end;
  };
  struct Shared {
    const Body* body;
    Index workers, count, visits;
    Queue queues[kMaxQueues];
  } shared;
  shared.body = &body;
  shared.workers = items < threads ? items : threads;
  shared.count = shared.workers < kMaxQueues ? shared.workers : kMaxQueues;
  shared.visits = steals_work() ? shared.count : 1;
  for (Index queue = 0; queue < shared.count; ++queue) {
    shared.queues[queue] = {items * queue / shared.count, items * (queue + 1) / shared.count};
  }
  const auto drain = [](Index worker, Index, void* context) {
    [[maybe_unused]] const FlushDenormals flush;
    Shared& shared = *static_cast<Shared*>(context);
    for (Index visit = 0; visit < shared.visits; ++visit) {
      Queue& queue = shared.queues[(worker * shared.count / shared.workers + visit) % shared.count];
      while (__atomic_load_n(&queue.next, __ATOMIC_RELAXED) < queue.end) {
        const Index item = __atomic_fetch_add(&queue.next, 1, __ATOMIC_RELAXED);
        if (item < queue.end) (*shared.body)(item, worker);
      }
    }
  };
  run_workers(shared.workers, drain, &shared);
}

}  // namespace fcl::FCL_TARGET
