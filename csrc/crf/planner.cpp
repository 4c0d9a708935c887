#include "crf/planner.h"

#include <algorithm>

#include "crf/order.h"

namespace fcl::tree_crf {
namespace {

// Enough samples to pay for a table's exponentials, and few enough for a step to stay in cache.
constexpr Index kMostBlockSamples = 64;
// A call goes over about four arrays of this size, which then fit in a second-level cache.
constexpr Index kBlockBytes = 128 << 10;
// A thread must have about 15 microseconds of work to earn its start.
constexpr double kCyclesPerJob = 50'000;

Index divide_up(Index a, Index b) { return (a + b - 1) / b; }

// As many as stay in cache, but enough that a chain's steps hide their latency and share a table.
Index most_block_rows(const Structure& structure, const Plan& plan, Index lanes,
                      Index value_bytes) {
  if (plan.samples_in_lanes) return kMostBlockSamples / lanes;
  if (structure.tables == Tables::kPerEdge && !structure.own_trees) return plan.rows;
  const Index labels = structure.label_count;
  const bool own_tables = structure.tables == Tables::kPerSample;
  const Index node_bytes = (plan.row_size + (own_tables ? labels * labels / 2 : 0)) * value_bytes;
  const Index least = own_tables ? 1 + 32 / plan.row_size : std::max<Index>(16, labels / 2);
  return std::min(std::max(kBlockBytes / node_bytes / structure.nodes, least), kMostBlockSamples);
}

}  // namespace

std::optional<Plan> make_plan(const Structure& structure, Index lanes, Index value_bytes,
                              Index threads, Workspace& workspace) {
  const Index batch = structure.batch, nodes = structure.nodes, labels = structure.label_count;
  const auto out_of_range = [&](Index count) { return count < 1 || count > labels; };
  if (structure.num_labels &&
      std::any_of(structure.num_labels, structure.num_labels + nodes, out_of_range)) {
    return {};
  }

  // The lanes go to whichever axis needs less padding. saved_size in cpu.py relies on this.
  Plan plan{};
  plan.samples_in_lanes = value_bytes == sizeof(float) && !structure.own_trees &&
                          labels <= kMostLabelsForSamplesInLanes[int(structure.tables)] &&
                          divide_up(batch, lanes) * labels <= batch * divide_up(labels, lanes);
  const Index width = plan.samples_in_lanes ? labels : divide_up(labels, lanes);
  plan.rows = plan.samples_in_lanes ? divide_up(batch, lanes) : batch;
  plan.row_size = width * lanes;
  const double cycles = double(plan.rows) * double(nodes) * double(width * (labels + 60)) / 2;
  threads = Index(std::clamp(cycles / kCyclesPerJob, 1.0, double(std::max<Index>(threads, 1))));

  // Jobs that share a table each prepare it and sum its gradient, which their rows must outweigh.
  const auto jobs_with = [&](Index least_edges) {
    const Index jobs = std::min(threads, plan.rows);
    if (structure.tables == Tables::kPerSample) return jobs;
    const Index edges_per_table = structure.tables == Tables::kShared ? batch * nodes : batch;
    return std::clamp<Index>(edges_per_table / least_edges, 1, jobs);
  };
  if (!structure.own_trees) {
    Order order(structure, 1, workspace);
    if (order.find(0, 1) < 0) return {};
    plan.steps = order.steps;
    plan.positions = order.positions;
    if (!plan.samples_in_lanes && jobs_with(2 * labels) < threads) {
      plan.cuts = order.split_by_subtree(threads, workspace);
    }
  }
  if (plan.cuts) {
    plan.block_rows = plan.rows;
    plan.block_count = 1;
    plan.jobs = threads;
    return plan;
  }

  // Without subtrees to share, large tables are worth repeating for fewer edges.
  const Index jobs = jobs_with(std::min(2 * labels, std::max<Index>(32, labels / 2)));
  const Index job_rows = divide_up(plan.rows, jobs);
  const Index most_rows = most_block_rows(structure, plan, lanes, value_bytes);
  plan.block_rows = divide_up(job_rows, divide_up(job_rows, most_rows));
  plan.block_count = divide_up(plan.rows, plan.block_rows);
  plan.jobs = std::min(jobs, plan.block_count);
  return plan;
}

}  // namespace fcl::tree_crf
