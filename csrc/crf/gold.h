// The gold term of a loss: the log of the summed weights of the labellings that agree with the gold
// labels. The loss is the log-partition less this.
//
// The known labels just add up their scores. The nodes whose labels are unknown, or lie in a set of
// several, form a smaller CRF of their own (unknown.h). So a few of them cost little. If they are
// most of the nodes, it is quicker to sum over the whole CRF again, with the other labels
// forbidden.
#pragma once

#include "crf/gradients.h"

namespace fcl::tree_crf {

// The sum of the scores that involve only known labels, for one sample of a valid tree.
template <class T>
double score_of_labels(const Call<T>& call, Index sample, const Index* labels);

template <class T>
class Gold {
 public:
  Gold(const Call<T>& call, GoldLabels given);

  bool labels_are_in_range() const { return most_unknown_ >= 0; }

  // These need valid trees, and labels in range.
  void subtract_from(double* totals) const;
  void subtract_gradient(const T* scales, T* of_emissions, TableGradients<T>& of_tables) const;

 private:
  bool sums_whole_crf() const;
  Call<T> clamped_call() const;

  const Call<T>& call_;
  GoldLabels given_;        // Sets have labels too: known where a set has one member.
  Index most_unknown_ = 0;  // In one sample.
  Index all_unknown_ = 0;
};

}  // namespace fcl::tree_crf
