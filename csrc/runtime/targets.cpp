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
  if (name == "baseline") return true;
#if defined(__x86_64__)
  // Asked directly, since the table behind __builtin_cpu_supports is empty in a Windows DLL.
  unsigned eax, ebx, ecx, edx, saved_by_system;
  if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) || !(ecx & bit_OSXSAVE) || !(ecx & bit_FMA)) {
    return false;
  }
  __asm__ volatile("xgetbv" : "=a"(saved_by_system), "=d"(edx) : "c"(0));
  constexpr unsigned kAvxRegisters = 0x06, kAvx512Registers = 0xe6;
  constexpr unsigned kAvx512 = bit_AVX512F | bit_AVX512DQ | bit_AVX512VL | bit_AVX512BW;
  const unsigned registers = name == "avx512" ? kAvx512Registers : kAvxRegisters;
  const unsigned features = name == "avx512" ? kAvx512 : bit_AVX2;
  return (saved_by_system & registers) == registers &&
         __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (ebx & features) == features;
#else
  return false;
#endif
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
