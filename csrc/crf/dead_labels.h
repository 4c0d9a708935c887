// A huge score is taken out of its node's row, which rounds away the node's other scores. That is
// harmless if its label wins. But the upward pass cannot know whether the rest of the tree rules
// the label out, so a call that meets such a score is checked here, and run again.
#pragma once

#include "crf/kernels.h"

namespace fcl::tree_crf {

// Returns the emissions, with -inf for each large one whose label has no probability. The trees
// must be valid. It takes scalar max-product passes over the samples that have such a score.
template <class T>
const T* without_dead_labels(const Call<T>& call);

}  // namespace fcl::tree_crf
