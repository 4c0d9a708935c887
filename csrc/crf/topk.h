// The k best labellings, read lazily off the beliefs that one max-product pass has left.
//
// Going down from the roots, each node has a best label given its parent's. Any other label has a
// *regret*: the score that it loses. A labelling is then a list of deviations from the best labels,
// and its score is the best score less their regrets. Each labelling follows from a better one by
// one more deviation, later in the order than that one's last. So a heap with two or three
// candidates for each labelling found so far always holds the next best.
#pragma once

#include "crf/kernels.h"

namespace fcl::tree_crf {

// `totals` and `beliefs` are from MaxKernels::beliefs. Fills (batch, k) and (batch, k, nodes).
template <class T>
void find_topk(const Call<T>& call, const double* totals, const T* beliefs, Index k, T* scores,
               Index* labels);

}  // namespace fcl::tree_crf
