// Runs the passes over a plan's blocks, each job on a thread.
#pragma once

#include <new>

#include "common/parallel.h"
#include "tree_crf/backtrack.h"
#include "tree_crf/downward.h"
#include "tree_crf/rewards.h"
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

// Makes a pass for each job, here where allocation may throw, and then runs them.
template <class T, class Job, class Make>
void run_jobs(const Call<T>& call, bool upward, void (Job::*run)(const Block&), const Make& make) {
  Job* jobs = allocate<Job>(call.workspace, call.plan.jobs);
  for (Index job = 0; job < call.plan.jobs; ++job) new (jobs + job) Job(make(job));
  for_each_block(call.plan, upward,
                 [&](const Block& block, Index job) { (jobs[job].*run)(block); });
}

template <class Type>
struct Tag {
  using type = Type;
};

template <class T, class Body>
void with_layout(const Call<T>& call, const Body& body) {
  if constexpr (std::is_same_v<T, float>) {
    if (call.plan.samples_in_lanes) return body(Tag<SamplesInLanes<T>>{});
  }
  body(Tag<LabelsInLanes<T>>{});
}

// The batch, with the spare lanes of its last rows.
template <class T>
Index padded_batch(const Call<T>& call) {
  return round_up(call.structure.batch, 32);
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
    run_jobs(call, true, &Job::run,
             [&](Index job) { return Job(call, clamp, messages, totals + job * stride); });
  });
  for (Index sample = 0; sample < call.structure.batch; ++sample) {
    for (Index job = 1; stride && job < plan.jobs; ++job) {
      totals[sample] += totals[job * stride + sample];
    }
    if (totals[sample] == kInfinity<double>) totals[sample] = kNaN<double>;
  }
  return totals;
}

// No step visits the absent nodes of trees that samples have to themselves.
template <class T>
void clear_unvisited(const Structure& structure, T* by_label) {
  if (structure.own_trees && structure.mask) {
    clear(by_label, structure.batch * structure.nodes * structure.label_count);
  }
}

// `gradients` has an entry per job, or is null.
template <class T>
void run_downward(const Call<T>& call, bool clamp, Messages<const T> messages, const T* scales,
                  T* marginals, const TableGradient<T>* gradients) {
  clear_unvisited(call.structure, marginals);
  with_layout(call, [&](auto layout) {
    using Job = Downward<typename decltype(layout)::type>;
    run_jobs(call, false, &Job::run, [&](Index job) {
      return Job(call, clamp, messages, scales, marginals,
                 gradients ? gradients[job] : TableGradient<T>{});
    });
  });
}

template <class T>
void run_rewards(const Call<T>& call, RewardInputs<T> inputs, T* result,
                 const TableGradient<T>* gradients) {
  clear_unvisited(call.structure, result);
  with_layout(call, [&](auto layout) {
    using Job = Rewards<typename decltype(layout)::type>;
    run_jobs(call, true, &Job::go_up, [&](Index) { return Job(call, inputs, nullptr, {}); });
    run_jobs(call, false, &Job::go_down,
             [&](Index job) { return Job(call, inputs, result, gradients[job]); });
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
