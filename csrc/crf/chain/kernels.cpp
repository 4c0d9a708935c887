// The entry points for a few chains with few labels, compiled once per instruction set.
#include "crf/chain/max_product.h"
#include "crf/chain/sum_product.h"

namespace fcl::FCL_TARGET::crf {
namespace {

// Calls body(the job's Kernel, sample, job) on every sample.
template <template <class, class> class Kernel, class T, class Body, class... Arguments>
bool for_each_chain(const Call<T>& call, const Body& body, const Arguments&... arguments) {
  const auto run = [&](auto size) {
    auto* kernels = make_jobs<Kernel<T, decltype(size)>>(call, arguments...);
    for_each_by_job(call.structure.batch, call.plan.jobs,
                    [&](Index sample, Index job) { body(kernels[job], sample, job); });
  };
  call.plan.row_size == kLanesOf<T> ? run(Constant<kLanesOf<T>>{})
                                    : run(Constant<2 * kLanesOf<T>>{});
  return true;
}

template <class T>
bool log_partition(const Call<T>& call, double* totals, T* saved) {
  const auto sum = [&](auto& kernel, Index sample, Index) {
    T* own = saved ? saved + sample * saved_per_chain(call.structure) : nullptr;
    totals[sample] = infinity_to_nan(kernel.log_partition(sample, own));
  };
  return for_each_chain<ChainSumProduct>(call, sum, Direction::kUp);
}

template <class T>
bool gradients(const Call<T>& call, const Backward<T>& backward) {
  const auto descend = [&](auto& kernel, Index sample, Index job) {
    kernel.gradients(sample, backward.saved + sample * saved_per_chain(call.structure),
                     backward.scales[sample], backward.of_emissions, backward.of_tables[job]);
  };
  return for_each_chain<ChainSumProduct>(call, descend, Direction::kDown);
}

template <class T>
bool decode(const Call<T>& call, double* totals, Index* labels) {
  return for_each_chain<ChainMaxProduct>(call, [&](auto& kernel, Index sample, Index) {
    totals[sample] = kernel.decode(sample, labels + sample * call.structure.nodes);
  });
}

template <class T>
constexpr ChainKernels<T> kKernels{{log_partition, gradients}, decode};

}  // namespace

const ByType<ChainKernels> kChainKernels{kKernels<float>, kKernels<double>};

}  // namespace fcl::FCL_TARGET::crf
