// Runs the passes over a plan's blocks, each job on a thread.
#pragma once

#include "crf/layouts/labels_in_lanes.h"
#include "crf/layouts/samples_in_lanes.h"
#include "simd/parallel.h"

namespace fcl::FCL_TARGET::crf {

// Cuts [0, items) into a fixed run per job, so that no sum depends on the timing of threads.
template <class Body>
void for_each_by_job(Index items, Index jobs, const Body& body) {
  parallel_for(jobs, jobs, [&](Index job, Index) {
    const Range run = nth_part({0, items}, job, jobs);
    for (Index item = run.begin; item < run.end; ++item) body(item, job);
  });
}

// An object for each job, made here where allocation may throw.
template <class Job, class T, class... Arguments>
Job* make_jobs(const Call<T>& call, const Arguments&... arguments) {
  return make_array<Job>(call.workspace, call.plan.jobs,
                         [&](Index) { return Job(call, arguments...); });
}

template <class Layout>
struct LayoutTag {
  using Type = Layout;
};

// Returns body(a tag of the plan's layout).
template <class T, class Body>
bool with_layout(const Call<T>& call, const Body& body) {
  if constexpr (std::is_same_v<T, float>) {
    if (call.plan.algorithm == Algorithm::kSamplesInLanes) return body(LayoutTag<SamplesInLanes>{});
  }
  return body(LayoutTag<LabelsInLanes<T>>{});
}

// Calls body(block, job) on every block. Returns false if a sample's own tree is not valid.
template <class T, class Body>
bool for_each_block(const Call<T>& call, const Body& body) {
  const Structure& structure = call.structure;
  const Plan& plan = call.plan;
  const auto block_at = [&](Index index) {
    const Range rows{index * plan.block_rows, min((index + 1) * plan.block_rows, plan.rows)};
    const Index lanes = plan.algorithm == Algorithm::kSamplesInLanes ? kLanesOf<T> : 1;
    const Range samples{rows.begin * lanes, min(rows.end * lanes, structure.batch)};
    return Block{rows, samples, rows.size(), plan.steps, {0, structure.nodes}};
  };
  if (plan.cuts) {  // Each pass then starts the jobs.
    body(block_at(0), 0);
    return true;
  }
  const auto make_order = [&](Index) { return Order(structure, plan.block_rows, call.workspace); };
  Order* orders =
      structure.own_trees ? make_array<Order>(call.workspace, plan.jobs, make_order) : nullptr;
  bool valid = true;
  for_each_by_job(plan.block_count, plan.jobs, [&](Index index, Index job) {
    if (call.interrupts.pending()) return;
    Block block = block_at(index);
    if (orders) {
      block.step_rows = 1;
      block.steps = orders[job].steps;
      block.positions.end = orders[job].find(block.rows.begin, block.rows.size());
      if (block.positions.end < 0) return __atomic_store_n(&valid, false, __ATOMIC_RELAXED);
    }
    body(block, job);
  });
  return valid;
}

// Runs a pass over a block: on its job, or by subtree on them all.
template <class Job, class... Arguments>
void run_pass(const Plan& plan, const Block& block, Job* jobs, Index job,
              const Arguments&... arguments) {
  if (!plan.cuts) return jobs[job].run(block, arguments...);
  const auto run_parts = [&](Index first, Index count) {
    for_each_by_job(count, count, [&](Index index, Index worker) {
      Block part = block;
      const Index cut = first + index;
      part.positions = {plan.cuts[cut], cut < plan.jobs ? plan.cuts[cut + 1] : block.positions.end};
      jobs[worker].run(part, arguments...);
    });
  };
  if (Job::kDirection == Direction::kDown) run_parts(plan.jobs, 1);
  run_parts(0, plan.jobs);
  if (Job::kDirection == Direction::kUp) run_parts(plan.jobs, 1);
}

// Finds a block's plane: a part of one that is saved, or else scratch that stays in its job's
// cache.
template <class T>
class Plane {
 public:
  using Value = std::remove_const_t<T>;

  Plane() = default;  // Is null for every block.

  explicit Plane(const Call<Value>& call, T* saved = nullptr, Index index = 0)
      : is_saved_(saved),
        stride_(call.structure.nodes * call.plan.row_size * (saved ? 1 : call.plan.block_rows)),
        data_(saved ? saved + index * call.plan.rows * stride_
                    : allocate<Value>(call.workspace,
                                      (call.plan.cuts ? 1 : call.plan.jobs) * stride_)) {}

  T* of(const Block& block, Index job) const {
    return data_ + (is_saved_ ? block.rows.begin : job) * stride_;
  }

 private:
  const bool is_saved_ = false;
  const Index stride_ = 0;
  T* const data_ = nullptr;
};

// Runs an upward pass, and collects what its jobs have added up for each of the block's samples.
template <class Job, class T, class... Arguments>
void run_upward(const Call<T>& call, const Block& block, Job* jobs, Index job, double* totals,
                const Arguments&... arguments) {
  const Range used = call.plan.cuts ? Range{0, call.plan.jobs} : Range{job, job + 1};
  for (Index at = used.begin; at < used.end; ++at) jobs[at].totals.begin_block(block);
  run_pass(call.plan, block, jobs, job, arguments...);
  for (Index sample = block.samples.begin; sample < block.samples.end; ++sample) {
    double total = 0;
    for (Index at = used.begin; at < used.end; ++at) {
      total += jobs[at].totals.of(sample - block.samples.begin);
    }
    totals[sample] = infinity_to_nan(total);
  }
}

}  // namespace fcl::FCL_TARGET::crf
