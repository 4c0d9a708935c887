#include "runtime/targets.h"

#include <atomic>
#include <iterator>
#include <string_view>

#include "target_list.h"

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

}  // namespace fcl
