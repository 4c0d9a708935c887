#include "common/runtime.h"

#include <atomic>
#include <iterator>
#include <stdexcept>
#include <string_view>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace fcl {
namespace {

#define FCL_NAME(target) #target,
constexpr const char* kTargetNames[] = {FCL_FOR_EACH_TARGET(FCL_NAME)};
#undef FCL_NAME

std::atomic<int>& chosen_target() {
  static std::atomic<int> chosen = [] {
    int target = target_count() - 1;
    while (!target_runs_here(target)) --target;
    return target;
  }();
  return chosen;
}

ParallelFor host_parallel_for = nullptr;

}  // namespace

int target_count() { return static_cast<int>(std::size(kTargetNames)); }

const char* target_name(int target) { return kTargetNames[target]; }

bool target_runs_here(int target) {
  const std::string_view name = target_name(target);
#if defined(__x86_64__)
  if (name == "avx512") {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw");
  }
  if (name != "baseline") return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#endif
  return name == "baseline";
}

int active_target() { return chosen_target(); }

void set_active_target(int target) { chosen_target() = target; }

bool has_bfloat16_matrix_unit() {
#if defined(__x86_64__)
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx >> 22 & 1);
#else
  return false;
#endif
}

void set_parallel_for(ParallelFor function) { host_parallel_for = function; }

void run_workers(Index workers, RangeFunction function, void* context) {
  if (workers <= 1 || host_parallel_for == nullptr) {
    function(0, workers, context);
  } else if (host_parallel_for(0, workers, 1, function, context) != 0) {
    throw std::runtime_error("the thread pool failed to run a kernel");
  }
}

}  // namespace fcl
