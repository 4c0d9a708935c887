// Where the gradients of the transitions, and of the start and end scores, are summed.
#pragma once

#include "crf/kernels.h"

namespace fcl::tree_crf {

// Collects the transitions' gradient from the jobs. `gradient` may be null.
template <class T>
class TableGradients {
 public:
  TableGradients(const Call<T>& call, T* gradient);

  // One per job. The first kernel to get these also clears what has not been cleared.
  const TableGradient<T>* by_job() const { return by_job_; }

  // Prepares for more terms, which are shared out by sample. Returns how many jobs may add them.
  Index share_by_sample();

  void finish() const;

 private:
  const Structure& structure_;
  T* const gradient_;
  const Index size_, jobs_;
  TableGradient<T>* const by_job_;
};

// A start score counts like an emission of its root, and an end score like one of its leaf.
template <class T>
void find_start_and_end_gradients(const Call<T>& call, Scores<T> gradients);

}  // namespace fcl::tree_crf
