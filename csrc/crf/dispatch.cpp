#include <type_traits>

#include "crf/kernels.h"
#include "runtime/targets.h"
#include "target_list.h"

FCL_FOR_EACH_TARGET(FCL_DECLARE_CRF_KERNELS)

namespace fcl::tree_crf {
namespace {

template <class T, template <class> class Group>
const Group<T>& of_type(const ByType<Group>& groups) {
  if constexpr (std::is_same_v<T, float>) {
    return groups.of_floats;
  } else {
    return groups.of_doubles;
  }
}

}  // namespace

template <class T>
Kernels<T> active_kernels() {
#define FCL_KERNELS_OF(target)                                                          \
  {of_type<T>(target::crf::kTreeKernels), of_type<T>(target::crf::kExpectationKernels), \
   of_type<T>(target::crf::kMaxKernels), of_type<T>(target::crf::kChainKernels),        \
   target::crf::kBinaryKernels},
  const Kernels<T> by_target[] = {FCL_FOR_EACH_TARGET(FCL_KERNELS_OF)};
#undef FCL_KERNELS_OF
  return by_target[active_target()];
}

template Kernels<float> active_kernels();
template Kernels<double> active_kernels();

}  // namespace fcl::tree_crf
