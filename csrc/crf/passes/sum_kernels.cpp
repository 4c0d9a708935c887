// The general kernels that sum over labellings. Each is a sequence of passes, which a block goes
// through while it is in cache.
#include "crf/passes/jobs.h"
#include "crf/passes/marginals.h"
#include "crf/passes/sampling.h"
#include "crf/passes/sum_product.h"

namespace fcl::FCL_TARGET::crf {
namespace {

template <class T>
bool log_partition(const Call<T>& call, double* totals, T* saved) {
  return with_layout(call, [&](auto tag) {
    using Upward = SumProductPass<typename decltype(tag)::Type>;
    Upward* upward = make_jobs<Upward>(call, kLeastSumExponent<T>, saved != nullptr);
    const Plane<T> weights(call, saved), sums(call, saved, 1);
    return for_each_block(call, [&](const Block& block, Index job) {
      run_upward(call, block, upward, job, totals,
                 Messages<T>{weights.of(block, job), sums.of(block, job)});
    });
  });
}

// With one sample a row, children can read their parent's marginals from the result.
template <class Layout, class T>
Plane<T> plane_for_marginals(const Call<T>& call, T* saved) {
  return saved || Layout::kSamples > 1 ? Plane<T>(call, saved, 2) : Plane<T>();
}

template <class T>
bool gradients(const Call<T>& call, const Backward<T>& backward) {
  return with_layout(call, [&](auto tag) {
    using Layout = typename decltype(tag)::Type;
    auto* downward = make_array<MarginalsPass<Layout>>(
        call.workspace, call.plan.jobs,
        [&](Index job) { return MarginalsPass<Layout>(call, backward.of_tables[job]); });
    const Plane<const T> weights(call, backward.saved), sums(call, backward.saved, 1);
    const Plane<T> marginals = plane_for_marginals<Layout, T>(call, nullptr);
    return for_each_block(call, [&](const Block& block, Index job) {
      begin_table_gradient(call.structure, block, backward.of_tables[job]);
      run_pass(call.plan, block, downward, job,
               Messages<const T>{weights.of(block, job), sums.of(block, job)}, backward.scales,
               marginals.of(block, job), backward.of_emissions);
    });
  });
}

template <class T>
bool marginals(const Call<T>& call, double* totals, T* result, T* saved,
               const TableGradient<T>& of_pairs) {
  return with_layout(call, [&](auto tag) {
    using Layout = typename decltype(tag)::Type;
    const T least_exponent = saved ? kLeastSumExponentForExpectations<T> : kLeastSumExponent<T>;
    auto* upward = make_jobs<SumProductPass<Layout>>(call, least_exponent, true);
    auto* downward = make_jobs<MarginalsPass<Layout>>(call, of_pairs);
    const Plane<T> weights(call, saved), sums(call, saved, 1);
    const Plane<T> marginals = plane_for_marginals<Layout>(call, saved);
    T* scales = allocate_zeros<T>(call.workspace, padded_batch(call.structure));
    return for_each_block(call, [&](const Block& block, Index job) {
      const Messages<T> messages{weights.of(block, job), sums.of(block, job)};
      run_upward(call, block, upward, job, totals, messages);
      for (Index sample = block.samples.begin; sample < block.samples.end; ++sample) {
        scales[sample] = scale_for(totals[sample], T(1));
      }
      begin_table_gradient(call.structure, block, of_pairs);
      run_pass(call.plan, block, downward, job, Messages<const T>{messages.weights, messages.sums},
               static_cast<const T*>(scales), marginals.of(block, job), result);
    });
  });
}

template <class T>
bool sample(const Call<T>& call, double* totals, const T* noise, Index draws, Index* labels) {
  auto* upward = make_jobs<SumProductPass<LabelsInLanes<T>>>(call, kLeastSumExponent<T>, true);
  auto* downward = make_jobs<SamplingPass<T>>(call, noise, draws, labels);
  const Plane<T> weights(call), sums(call);
  return for_each_block(call, [&](const Block& block, Index job) {
    const Messages<T> messages{weights.of(block, job), sums.of(block, job)};
    run_upward(call, block, upward, job, totals, messages);
    unlabel(labels, block.samples, draws * call.structure.nodes);
    run_pass(call.plan, block, downward, job, Messages<const T>{messages.weights, messages.sums});
  });
}

template <class T>
constexpr TreeKernels<T> kKernels{kLanesOf<T>, {log_partition, gradients}, {marginals, sample}};

}  // namespace

const ByType<TreeKernels> kTreeKernels{kKernels<float>, kKernels<double>};

}  // namespace fcl::FCL_TARGET::crf
