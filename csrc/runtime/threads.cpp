#include "runtime/threads.h"

#include <stdexcept>

namespace fcl {
namespace {

ParallelFor host_parallel_for = nullptr;

}  // namespace

void set_parallel_for(ParallelFor function) { host_parallel_for = function; }

void run_workers(Index workers, RangeFunction function, void* context) {
  if (workers <= 1 || host_parallel_for == nullptr) {
    function(0, workers, context);
  } else if (host_parallel_for(0, workers, 1, function, context) != 0) {
    throw std::runtime_error("the thread pool failed to run a kernel");
  }
}

}  // namespace fcl
