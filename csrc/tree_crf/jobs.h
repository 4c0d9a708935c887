// Runs the passes over a plan's blocks, each job on a thread.
#pragma once

#include <new>

#include "common/parallel.h"
#include "tree_crf/backtrack.h"
#include "tree_crf/downward.h"
#include "tree_crf/upward.h"

namespace fcl::FCL_TARGET::crf {

// Products of small probabilities are often denormal, and x86 is very slow to make those.
class FlushDenormals {
#if defined(__SSE__)
 public:
  FlushDenormals() { __builtin_ia32_ldmxcsr(previous_ | 0x8000); }
  ~FlushDenormals() { __builtin_ia32_ldmxcsr(previous_); }

 private:
  const unsigned previous_ = __builtin_ia32_stmxcsr();
#endif
};

// Cuts [0, items) into a fixed run per job, so that no sum depends on the timing of threads.
template <class Body>
void for_each_by_job(Index items, Index jobs, const Body& body) {
  parallel_for(jobs, jobs, [&](Index job, Index) {
    [[maybe_unused]] const FlushDenormals flush;
    for (Index item = items * job / jobs; item < items * (job + 1) / jobs; ++item) body(item, job);
  });
}

// Calls body(block, job) on every block, in an order that suits a pass in the given direction.
template <class Body>
void for_each_block(const Plan& plan, bool upward, const Body& body) {
  const auto run = [&](const Block* blocks, Index count, Index jobs) {
    for_each_by_job(count, jobs, [&](Index block, Index job) { body(blocks[block], job); });
  };
  if (plan.by_subtree && !upward) run(&plan.trunk, 1, 1);
  run(plan.blocks, plan.block_count, plan.jobs);
  if (plan.by_subtree && upward) run(&plan.trunk, 1, 1);
}

template <class Type>
struct Tag {
  using type = Type;
};

template <class T, class Body>
void with_layout(const Call<T>& call, const Body& body) {
  if (!call.plan.samples_in_lanes) return body(Tag<LabelsInLanes<T>>{});
  if constexpr (std::is_same_v<T, float>) {
    // With binary labels, the loops over a row would cost more than their contents.
    if (call.structure.label_count == 2) return body(Tag<SamplesInLanes<T, 2>>{});
  }
  body(Tag<SamplesInLanes<T>>{});
}

// The batch, with the spare lanes of its last row.
template <class T>
Index padded_batch(const Call<T>& call) {
  return round_up(call.structure.batch, kLanesOf<T>);
}

template <class T>
Index plane_size(const Call<T>& call) {
  return call.structure.nodes * call.plan.rows * call.plan.row_size;
}

// Returns each sample's total: for sums its log-partition, and NaN if a score is NaN or +inf.
template <class Semiring, class T>
double* run_upward(const Call<T>& call, bool clamp, Messages<T> messages) {
  const Plan& plan = call.plan;
  const Index stride = plan.by_subtree ? padded_batch(call) + 8 : 0;  // A cache line apart.
  double* totals = allocate_zeros<double>(call.workspace, padded_batch(call) + plan.jobs * stride);
  with_layout(call, [&](auto layout) {
    using Job = Upward<typename decltype(layout)::type, Semiring>;
    Job* jobs = allocate<Job>(call.workspace, plan.jobs);
    for (Index job = 0; job < plan.jobs; ++job) {
      new (jobs + job) Job(call, clamp, messages, totals + job * stride);
    }
    for_each_block(plan, true, [&](const Block& block, Index job) { jobs[job].run(block); });
  });
  for (Index sample = 0; sample < call.structure.batch; ++sample) {
    for (Index job = 1; stride && job < plan.jobs; ++job) {
      totals[sample] += totals[job * stride + sample];
    }
    if (totals[sample] == kInfinity<double>) totals[sample] = kNaN<double>;
  }
  return totals;
}

// `gradients` has an entry per job, or is null.
template <class T>
void run_downward(const Call<T>& call, bool clamp, Messages<const T> messages, const T* scales,
                  T* marginals, const TableGradient<T>* gradients) {
  const Structure& structure = call.structure;
  if (structure.own_trees && structure.mask) {  // No step visits their absent nodes.
    clear(marginals, structure.batch * structure.nodes * structure.label_count);
  }
  with_layout(call, [&](auto layout) {
    using Job = Downward<typename decltype(layout)::type>;
    Job* jobs = allocate<Job>(call.workspace, call.plan.jobs);
    for (Index job = 0; job < call.plan.jobs; ++job) {
      new (jobs + job) Job(call, clamp, messages, scales, marginals,
                           gradients ? gradients[job] : TableGradient<T>{});
    }
    for_each_block(call.plan, false, [&](const Block& block, Index job) { jobs[job].run(block); });
  });
}

template <class T>
void run_backtrack(const Call<T>& call, T* beliefs, Index* labels) {
  with_layout(call, [&](auto layout) {
    for_each_block(call.plan, false, [&](const Block& block, Index) {
      backtrack<typename decltype(layout)::type>(call, block, beliefs, labels);
    });
  });
}

}  // namespace fcl::FCL_TARGET::crf
