// Runs the passes over a plan's blocks, each job on a thread.
#pragma once

#include <new>

#include "simd/parallel.h"
#include "crf/order.h"
#include "crf/pass.h"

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
    const Range run = nth_part({0, items}, job, jobs);
    for (Index item = run.begin; item < run.end; ++item) body(item, job);
  });
}

// An object for each job, made here where allocation may throw. Nothing destroys them.
template <class Job, class T, class Make>
Job* make_jobs(const Call<T>& call, const Make& make) {
  Job* jobs = allocate<Job>(call.workspace, call.plan.jobs);
  for (Index job = 0; job < call.plan.jobs; ++job) new (jobs + job) Job(make(job));
  return jobs;
}

// Calls body(block, job) on every block. Returns false if a sample's own tree is not valid.
template <class T, class Body>
bool for_each_block(const Call<T>& call, const Body& body) {
  const Structure& structure = call.structure;
  const Plan& plan = call.plan;
  const auto block_at = [&](Index index) {
    const Range rows{index * plan.block_rows, min((index + 1) * plan.block_rows, plan.rows)};
    const Index lanes = plan.samples_in_lanes ? kLanesOf<T> : 1;
    const Range samples{rows.begin * lanes, min(rows.end * lanes, structure.batch)};
    return Block{rows, samples, rows.size(), plan.steps, {0, structure.nodes}};
  };
  if (plan.cuts) {  // Each pass then starts the jobs.
    body(block_at(0), 0);
    return true;
  }
  const auto make_order = [&](Index) { return Order(structure, plan.block_rows, call.workspace); };
  Order* orders = structure.own_trees ? make_jobs<Order>(call, make_order) : nullptr;
  bool valid = true;
  for_each_by_job(plan.block_count, plan.jobs, [&](Index index, Index job) {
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

template <class T>
Index plane_size(const Call<T>& call) {
  return call.structure.nodes * call.plan.rows * call.plan.row_size;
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
        data_(saved ? saved + index * plane_size(call)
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

// The batch, with the spare lanes of its last rows.
template <class T>
Index padded_batch(const Call<T>& call) {
  return round_up(call.structure.batch, 32);
}

}  // namespace fcl::FCL_TARGET::crf
