// The kernels in the expectation semiring.
#include "crf/passes/expectation_down.h"
#include "crf/passes/jobs.h"

namespace fcl::FCL_TARGET::crf {
namespace {

// Calls then(block, job, its planes) after the upward pass over each block.
template <class Layout, class T, class Then>
bool expect(const Call<T>& call, const T* saved, const T* grad_marginals, double* totals,
            const Then& then) {
  auto* upward = make_jobs<ExpectationUpPass<Layout>>(call, grad_marginals);
  const Plane<const T> weights(call, saved), sums(call, saved, 1), marginals(call, saved, 2);
  const Plane<T> rewards(call), expected(call);
  return for_each_block(call, [&](const Block& block, Index job) {
    const ExpectationPlanes<T> planes{{weights.of(block, job), sums.of(block, job)},
                                      marginals.of(block, job),
                                      rewards.of(block, job),
                                      expected.of(block, job)};
    run_upward(call, block, upward, job, totals, planes);
    then(block, job, planes);
  });
}

template <class T>
bool entropy(const Call<T>& call, const T* saved, double* entropies) {
  return with_layout(call, [&](auto tag) {
    return expect<typename decltype(tag)::Type, T>(call, saved, nullptr, entropies,
                                                   [](const auto&...) {});
  });
}

template <class T>
bool gradients(const Call<T>& call, Rewards<T> rewards, const Backward<T>& backward) {
  return with_layout(call, [&](auto tag) {
    using Layout = typename decltype(tag)::Type;
    auto* downward =
        make_array<ExpectationDownPass<Layout>>(call.workspace, call.plan.jobs, [&](Index job) {
          return ExpectationDownPass<Layout>(call, backward.of_tables[job], rewards);
        });
    const auto descend = [&](const Block& block, Index job, const ExpectationPlanes<T>& planes) {
      begin_table_gradient(call.structure, block, backward.of_tables[job]);
      run_pass(call.plan, block, downward, job, planes, backward.scales, backward.of_emissions);
    };
    double* unused_totals = allocate<double>(call.workspace, call.structure.batch);
    return expect<Layout>(call, backward.saved, rewards.of_labels, unused_totals, descend);
  });
}

}  // namespace

const ByType<ExpectationKernels> kExpectationKernels{{entropy, gradients}, {entropy, gradients}};

}  // namespace fcl::FCL_TARGET::crf
