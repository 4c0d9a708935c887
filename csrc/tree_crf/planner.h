// Checks the trees, puts their nodes in order and shares the work out among threads.
#pragma once

#include <vector>

#include "tree_crf/problem.h"

namespace fcl::tree_crf {

// The most labels for which samples go in the lanes, by kind of table. Past these, products need
// the deeper blocking of one sample a row, or summing each edge's gradient across lanes is too
// dear.
constexpr Index kMostLabelsForSamplesInLanes[] = {32, 12, 0};

class Planner {
 public:
  // The structure must have at least one sample and one node.
  Planner(const Structure& structure, Index lanes, bool is_float, Index threads);

  // Null if a parent or a count of labels is out of range, or the parents form a cycle.
  const Plan* plan() const { return valid_ ? &plan_ : nullptr; }

 private:
  bool add_steps(Index first_sample, Index samples);
  void mark_steps(Step* begin, Step* end, Index first_sample, Index samples);
  bool split_by_subtree(Index jobs);

  const Structure& structure_;
  std::vector<Step> steps_;
  std::vector<Block> blocks_;
  Plan plan_{};
  bool valid_ = false;
};

}  // namespace fcl::tree_crf
