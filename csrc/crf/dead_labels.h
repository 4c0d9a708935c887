// A huge score is taken out of its node's row, which rounds away the node's other scores. That is
// harmless if its label wins. But the upward pass cannot know whether the rest of the tree rules
// the label out, so a call that meets such a score is checked here, and run again.
//
// Only emissions can be mended in this way. Any other score is shared, and may count in one sample
// and be ruled out in the next, so a huge one sends the call to the reference.
#pragma once

#include "crf/kernels.h"

namespace fcl::tree_crf {

// The limit is below the least score that the kernels take out of a row, which is 2^21 log(2).
inline bool is_huge(double score) { return score > 1e6 && score < __builtin_inf(); }

// Whether a start or an end score, or a transition, is huge.
template <class T>
bool has_huge_boundary_score(const Call<T>& call);
template <class T>
bool has_huge_transition(const Call<T>& call);

// Returns the emissions, with -inf for each huge one whose label has no probability. The trees
// must be valid. It takes scalar max-product passes over the samples that have such a score.
template <class T>
const T* without_dead_labels(const Call<T>& call);

}  // namespace fcl::tree_crf
