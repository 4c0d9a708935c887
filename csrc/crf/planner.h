// Chooses a layout and shares the work out among threads.
#pragma once

#include <optional>

#include "crf/problem.h"

namespace fcl::tree_crf {

// The most labels for which samples go in the lanes, by kind of table. Past these, products need
// the deeper blocking of one sample a row, or summing each edge's gradient across lanes is too
// dear.
constexpr Index kMostLabelsForSamplesInLanes[] = {32, 12, 0};

// The structure must have at least one sample and one node. There is no plan if a count of labels
// is out of range, or a shared tree is not valid.
std::optional<Plan> make_plan(const Structure& structure, Index lanes, Index value_bytes,
                              Index threads, Workspace& workspace);

}  // namespace fcl::tree_crf
