// Parallel loops for kernels. Include it only from a kernels.cpp.
#pragma once

#include "common/runtime.h"

namespace fcl::FCL_TARGET {

// Calls body(item, worker) once for each item in [0, items), with worker < threads.
// Workers take items as they come free, so a result must not depend on `worker`, which only
// selects scratch memory. The body must not throw.
template <class Body>
void parallel_for(Index items, Index threads, const Body& body) {
  struct Queue {
    const Body& body;
    Index items;
    Index next;
  } queue{body, items, 0};
  const auto drain = [](Index worker, Index, void* context) {
    Queue& shared = *static_cast<Queue*>(context);
    for (Index item;
         (item = __atomic_fetch_add(&shared.next, 1, __ATOMIC_RELAXED)) < shared.items;) {
      shared.body(item, worker);
    }
  };
  run_workers(items < threads ? items : threads, drain, &queue);
}

}  // namespace fcl::FCL_TARGET
