// The general kernels that sum over labellings. Each is a sequence of passes, which a block goes
// through while it is in cache.
#include "crf/passes/jobs.h"
#include "crf/passes/marginals.h"
#include "crf/passes/sampling.h"
#include "crf/passes/sum_product.h"

namespace fcl::FCL_TARGET::crf {
namespace {

template <class T>
struct MessagePlanes {
  Plane<T> weights, sums, safe_sums;

  Messages<T> of(const Block& block, Index job) const {
    return {weights.of(block, job), sums.of(block, job), safe_sums.of(block, job)};
  }
};

// Those of a log-partition. They are scratch if nothing is saved.
template <class T>
MessagePlanes<T> value_planes(const Call<std::remove_const_t<T>>& call, T* saved) {
  return {Plane<T>(call, saved), Plane<T>(call, saved, 1),
          saved ? Plane<T>(call, saved, 2) : Plane<T>()};
}

template <class T>
bool log_partition(const Call<T>& call, double* totals, T* saved) {
  return with_layout(call, [&](auto tag) {
    using Upward = SumProductPass<typename decltype(tag)::Type>;
    Upward* upward = make_jobs<Upward>(call, kLeastSumExponent<T>, saved != nullptr);
    const MessagePlanes<T> planes = value_planes(call, saved);
    return for_each_block(call, [&](const Block& block, Index job) {
      run_upward(call, block, upward, job, totals, planes.of(block, job));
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
    const MessagePlanes<const T> planes = value_planes(call, backward.saved);
    const Plane<T> marginals = plane_for_marginals<Layout, T>(call, nullptr);
    return for_each_block(call, [&](const Block& block, Index job) {
      begin_table_gradient(call.structure, block, backward.of_tables[job]);
      run_pass(call.plan, block, downward, job, planes.of(block, job), backward.scales,
               marginals.of(block, job), backward.of_emissions);
    });
  });
}

template <class T>
bool marginals(const Call<T>& call, double* totals, const Marginals<T>& wanted) {
  // Pair marginals are the gradient of the log-partition, were each edge to have its own table.
  const bool by_edge = wanted.of_pairs;
  const TableGradient<T> of_pairs{nullptr, wanted.of_pairs,
                                  by_edge ? Clearing::kAtEachBlock : Clearing::kDone, by_edge};
  return with_layout(call, [&](auto tag) {
    using Layout = typename decltype(tag)::Type;
    const T least_exponent =
        wanted.may_get_huge_gradient ? kLeastSumExponentForExpectations<T> : kLeastSumExponent<T>;
    auto* upward = make_jobs<SumProductPass<Layout>>(call, least_exponent, true);
    auto* downward = make_jobs<MarginalsPass<Layout>>(call, of_pairs);
    const MessagePlanes<T> planes{Plane<T>(call, wanted.saved), Plane<T>(call, wanted.saved, 1),
                                  Plane<T>(call)};
    const Plane<T> marginals = plane_for_marginals<Layout>(call, wanted.saved);
    T* scales = allocate_zeros<T>(call.workspace, padded_batch(call.structure));
    return for_each_block(call, [&](const Block& block, Index job) {
      const Messages<T> messages = planes.of(block, job);
      run_upward(call, block, upward, job, totals, messages);
      for (Index sample = block.samples.begin; sample < block.samples.end; ++sample) {
        scales[sample] = scale_for(totals[sample], T(1));
      }
      begin_table_gradient(call.structure, block, of_pairs);
      run_pass(call.plan, block, downward, job, messages.view(), static_cast<const T*>(scales),
               marginals.of(block, job), wanted.of_nodes);
    });
  });
}

template <class T>
bool sample(const Call<T>& call, double* totals, const T* noise, Index draws, Index* labels) {
  auto* upward = make_jobs<SumProductPass<LabelsInLanes<T>>>(call, kLeastSumExponent<T>, true);
  auto* downward = make_jobs<SamplingPass<T>>(call, noise, draws, labels);
  const MessagePlanes<T> planes = value_planes<T>(call, nullptr);
  return for_each_block(call, [&](const Block& block, Index job) {
    const Messages<T> messages = planes.of(block, job);
    run_upward(call, block, upward, job, totals, messages);
    unlabel(labels, block.samples, draws * call.structure.nodes);
    run_pass(call.plan, block, downward, job, messages.view());
  });
}

template <class T>
constexpr TreeKernels<T> kKernels{kLanesOf<T>, {log_partition, gradients}, {marginals, sample}};

}  // namespace

const ByType<TreeKernels> kTreeKernels{kKernels<float>, kKernels<double>};

}  // namespace fcl::FCL_TARGET::crf
