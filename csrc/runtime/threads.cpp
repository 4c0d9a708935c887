#include "runtime/threads.h"

#include <atomic>
#include <exception>
#include <stdexcept>
#include <thread>

namespace fcl {
namespace {

ParallelFor host_parallel_for = nullptr;
bool allows_stealing = true;

// No exception may pass through the pool, which is written in C.
struct Job {
  RangeFunction function;
  void* context;
  std::atomic<bool> has_failed{false};
  std::exception_ptr failure{};

  static void run(Index begin, Index end, void* self) {
    Job& job = *static_cast<Job*>(self);
    try {
      job.function(begin, end, job.context);
    } catch (...) {
      if (!job.has_failed.exchange(true)) job.failure = std::current_exception();
    }
  }
};

}  // namespace

void set_parallel_for(ParallelFor function, bool work_stealing) {
  host_parallel_for = function;
  allows_stealing = work_stealing;
}

bool steals_work() { return allows_stealing; }

void run_workers(Index workers, RangeFunction function, void* context) {
  if (workers <= 1 || host_parallel_for == nullptr) return function(0, workers, context);
  Job job{function, context};
  if (host_parallel_for(0, workers, 1, Job::run, &job) != 0) {
    throw std::runtime_error("the thread pool failed to run a kernel");
  }
  if (job.failure) std::rethrow_exception(job.failure);
}

void yield_thread() { std::this_thread::yield(); }

void SpinLock::lock() {
  while (__atomic_test_and_set(&is_locked, __ATOMIC_ACQUIRE)) yield_thread();
}

void SpinLock::unlock() { __atomic_clear(&is_locked, __ATOMIC_RELEASE); }

}  // namespace fcl
