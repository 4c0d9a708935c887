// Chooses how a call lays out its work, and shares that out among threads.
//
// A *row* holds one node's scores in whole vectors: for one sample with the labels in the lanes, or
// for a vector's worth of samples with one vector per label. A *block* is some rows that go through
// all of a call's passes together, while they are in cache. A *plane* is an array with a row for
// every node. A *job* is one thread's share of the work.
#pragma once

#include <optional>

#include "crf/order.h"

namespace fcl::tree_crf {

enum class Algorithm { kLabelsInLanes, kSamplesInLanes, kBinary, kChain };

// What a query's kernels can do. Each level includes the one before.
enum class Choices { kLabelsInLanes, kEitherLayout, kAll };

// Each job takes an equal run of blocks. If there are `cuts`, all rows form one block, and job j
// takes the subtrees at positions cuts[j] to cuts[j + 1]. The trunk comes after the last.
struct Plan {
  Algorithm algorithm;  // The binary kernels may give up, and leave the call to this layout.
  bool tries_binary;
  Index rows, row_size, block_rows, block_count, jobs;
  bool keeps_tables;   // Does each job keep every table that it has prepared?
  bool reuses_tables;  // Does a prepared table serve enough rows to be worth a look for sparsity?
  const Step* steps;   // Null if samples have their own trees, which the jobs put in order.
  const Index* positions;  // Of each node's step.
  const Index* cuts;
};

// No instruction set has wider vectors, and the others' widths divide this.
constexpr Index kWidestVectorBytes = 64;

// The most labels for which samples go in the lanes, by kind of `Tables`. Past 32, a product needs
// the deeper blocking of one sample a row. Past 12, it costs too much to sum the gradient across
// the lanes at every edge.
constexpr Index kMostLabelsForSamplesInLanes[] = {32, 12, 0, 12};

// The binary kernels hold one bit per sample in a word of 32, or fewer where vectors are short.
FCL_SHARED constexpr Index binary_block_samples(Index lanes) { return lanes < 8 ? 4 * lanes : 32; }

// Do all the rows of a step share a table, which the next step does not?
FCL_SHARED bool has_table_per_step(const Structure& structure) {
  return !structure.own_trees && (structure.tables == Tables::kPerEdge ||
                                  (structure.tables == Tables::kByType && !structure.own_types));
}

// The structure must be simplified, and have at least one sample and one node. There is no plan if
// a shared tree is not valid.
std::optional<Plan> make_plan(const Structure& structure, Choices choices, Index lanes,
                              Index value_bytes, Index threads, Workspace& workspace);

}  // namespace fcl::tree_crf
