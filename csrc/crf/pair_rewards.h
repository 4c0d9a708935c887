// Turns the gradient of the pair marginals into terms that the expectation passes take.
//
// A pair's marginal is the parent's marginal times P(child's label | parent's). The first factor
// gives the parent a reward: the edge's expected incoming gradient, given its label. The second
// depends only on the edge's table and on the child's belief, and gives each of them a gradient.
#pragma once

#include "crf/gradients.h"

namespace fcl::tree_crf {

template <class T>
class PairRewards {
 public:
  // Both arrays are (batch, nodes, labels, labels). It overwrites the first.
  PairRewards(const Call<T>& call, T* pair_marginals, const T* grad);

  Rewards<T> of_nodes() const { return {rewards_, of_beliefs_}; }

  void add_to_tables(TableGradients<T>& tables) const;

 private:
  const Call<T>& call_;
  T* const of_pairs_;
  T *const rewards_, *const of_beliefs_;  // Like the emissions.
};

}  // namespace fcl::tree_crf
