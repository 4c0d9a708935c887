#include "crf/plan.h"

#include <algorithm>

namespace fcl::tree_crf {
namespace {

// Enough samples to pay for a table's exponentials, and few enough for a step to stay in cache.
constexpr Index kMostBlockSamples = 64;
// A call goes over about four planes of this size, which then fit in a 512 KB second-level cache.
constexpr Index kBlockBytes = 128 << 10;
// A thread must have about 15 microseconds of work to earn its start.
constexpr double kCyclesPerJob = 50'000;
// What a vector costs in a pass besides its product, counted in multiply-adds of half a cycle.
constexpr Index kOverheadPerVector = 60;
// Preparing a table costs about as much as 16 rows' products with it: an exponential has 16 steps.
constexpr Index kRowsPerPreparation = 16;
// A job keeps no more prepared scores than this, which is 16 MB of floats.
constexpr Index kMostKeptScores = 4 << 20;
// Each also has a few kilobytes of rows. A block has too few edges to return to more than these.
constexpr Index kMostKeptTables = 2048;
// A few chains leave the general passes waiting for each step's result. The chain kernels wait
// less, but do about six times the arithmetic for a pair of labels.
constexpr Index kMostChainLabels = 16, kMostChainVectors = 2;
// On AVX2 the two ways take about the same time at 5 samples of one vector, or 3 of two.
constexpr Index kMostChainVectorsInBatch = 5;

bool suits_chain_kernels(const Structure& structure, Index lanes) {
  return structure.is_chain && structure.tables == Tables::kShared &&
         structure.batch * ceil_div(structure.label_count, lanes) <= kMostChainVectorsInBatch &&
         structure.label_count <= std::min(kMostChainLabels, kMostChainVectors * lanes);
}

// The lanes go to whichever axis needs less padding. saved_size in cpu.py relies on this.
bool suits_samples_in_lanes(const Structure& structure, Index lanes, Index value_bytes) {
  const Index batch = structure.batch, labels = structure.label_count;
  return value_bytes == sizeof(float) && !structure.own_trees && !structure.own_types &&
         labels <= kMostLabelsForSamplesInLanes[int(structure.tables)] &&
         ceil_div(batch, lanes) * labels <= batch * ceil_div(labels, lanes);
}

bool suits_binary_kernels(const Structure& structure, Index lanes) {
  return structure.label_count == 2 && !structure.mask && !structure.num_labels &&
         !structure.edge_types && 2 * structure.batch >= binary_block_samples(lanes);
}

// As many as stay in cache, but enough that a chain's steps hide their latency and share a table.
Index most_block_rows(const Structure& structure, const Plan& plan, Index lanes,
                      Index value_bytes) {
  if (plan.algorithm == Algorithm::kSamplesInLanes) return kMostBlockSamples / lanes;
  if (has_table_per_step(structure) && !plan.keeps_tables) return plan.rows;
  const Index labels = structure.label_count;
  const bool own_tables = structure.tables == Tables::kPerSample;
  const Index node_bytes = (plan.row_size + (own_tables ? labels * labels / 2 : 0)) * value_bytes;
  const Index least = own_tables ? 1 + 32 / plan.row_size : std::max<Index>(16, labels / 2);
  return std::min(std::max(kBlockBytes / node_bytes / structure.nodes, least), kMostBlockSamples);
}

// Jobs that share a table each prepare it and sum its gradient, which their edges must outweigh.
Index most_jobs(const Structure& structure, const Plan& plan, Index threads, Index least_edges) {
  const Index jobs = std::min(threads, plan.rows);
  if (structure.tables == Tables::kPerSample) return jobs;
  const Index edges_per_table = structure.batch * structure.nodes / structure.table_count;
  return std::clamp<Index>(edges_per_table / least_edges, 1, jobs);
}

void plan_tables(const Structure& structure, Plan& plan) {
  const Index rows_per_table = plan.rows * structure.nodes / structure.table_count;
  const bool returns_to_tables = structure.tables == Tables::kByType ||
                                 (structure.tables == Tables::kPerEdge && structure.own_trees);
  plan.keeps_tables =
      returns_to_tables && rows_per_table >= 2 &&
      structure.table_count <= std::min(kMostKeptTables, kMostKeptScores / table_size(structure));
  plan.reuses_tables =
      rows_per_table >= kRowsPerPreparation &&
      (structure.tables == Tables::kShared || plan.keeps_tables || has_table_per_step(structure));
}

}  // namespace

std::optional<Plan> make_plan(const Structure& structure, Choices choices, Index lanes,
                              Index value_bytes, Index threads, Workspace& workspace) {
  const Index batch = structure.batch, labels = structure.label_count;
  Plan plan{};
  if (choices == Choices::kAll && suits_chain_kernels(structure, lanes)) {
    plan.algorithm = Algorithm::kChain;
  } else if (choices != Choices::kLabelsInLanes &&
             suits_samples_in_lanes(structure, lanes, value_bytes)) {
    plan.algorithm = Algorithm::kSamplesInLanes;
    plan.tries_binary = choices == Choices::kAll && suits_binary_kernels(structure, lanes);
  }
  const bool samples_in_lanes = plan.algorithm == Algorithm::kSamplesInLanes;
  const Index row_vectors = samples_in_lanes ? labels : ceil_div(labels, lanes);
  plan.rows = samples_in_lanes ? ceil_div(batch, lanes) : batch;
  plan.row_size = row_vectors * lanes;
  const double cycles = double(plan.rows) * double(structure.nodes) *
                        double(row_vectors * (labels + kOverheadPerVector)) / 2;
  threads = Index(std::clamp(cycles / kCyclesPerJob, 1.0, double(std::max<Index>(threads, 1))));
  if (plan.algorithm == Algorithm::kChain) {
    plan.jobs = std::min(threads, batch);
    return plan;
  }

  plan_tables(structure, plan);
  if (!structure.own_trees) {
    Order order(structure, 1, workspace);
    if (order.find(0, 1) < 0) return {};
    plan.steps = order.steps;
    plan.positions = order.positions;
    if (!samples_in_lanes && most_jobs(structure, plan, threads, 2 * labels) < threads) {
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
  const Index least_edges = std::min(2 * labels, std::max<Index>(32, labels / 2));
  const Index jobs = most_jobs(structure, plan, threads, least_edges);
  const Index job_rows = ceil_div(plan.rows, jobs);
  const Index most_rows = most_block_rows(structure, plan, lanes, value_bytes);
  plan.block_rows = ceil_div(job_rows, ceil_div(job_rows, most_rows));
  plan.block_count = ceil_div(plan.rows, plan.block_rows);
  plan.jobs = std::min(jobs, plan.block_count);
  return plan;
}

}  // namespace fcl::tree_crf
