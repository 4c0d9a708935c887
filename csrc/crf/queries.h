// The tree CRF's entry points. Each plans its call, chooses among the kernels and finishes their
// results. ops/crf/problem.py describes those.
#pragma once

#include "crf/saved.h"

namespace fcl::tree_crf {

// One value per sample, or a single one for their sum or their mean.
template <class T>
struct Values {
  T* data;
  bool is_reduced, is_mean;
};

// Serves one query. Each returns false if a parent, count, edge type or label is out of range, or
// the parents form a cycle. It throws std::invalid_argument if `saved` does not fit, and
// Interrupted after Ctrl-C.
template <class T>
class Queries {
 public:
  Queries(const Problem<T>& problem, Index threads);

  bool forward(Values<T> values, Saved<T> saved);
  bool backward(Saved<const T> saved, Values<const T> grad, Scores<T> gradients);
  bool marginals(T* result, Saved<T> saved);
  bool marginals_backward(Saved<const T> saved, const T* grad, Scores<T> gradients);
  bool entropy(T* result, Saved<T> saved);
  bool entropy_backward(Saved<const T> saved, const T* grad, Scores<T> gradients);
  bool pair_marginals(T* result);
  bool pair_marginals_backward(const T* grad, Scores<T> gradients);
  bool decode(Index* labels);
  bool topk(Index k, T* scores, Index* labels);
  bool sample(const T* noise, Index draws, Index* labels);

  const Route& route() const { return route_; }

 private:
  template <class Body>
  bool run(Choices choices, const Body& body);
  template <class Body>
  bool run_backward(Choices choices, Scores<T> gradients, const Body& body);
  template <class Forward>
  bool resume(Saved<const T>& saved, const Forward& forward);
  template <class Body>
  bool try_binary(const Call<T>& call, const Body& body);

  Call<T> with_all_labels(Call<T> call) const;
  bool find_log_partitions(const Call<T>& call, T* planes);
  bool find_gradients(const Call<T>& call, const Backward<T>& backward);
  bool differentiate_expectation(Saved<const T> saved, Rewards<T> rewards, Values<const T> grad,
                                 Scores<T> gradients);
  template <class Total>
  T* find_scales(const Total* totals, Values<const T> grad);
  void write_notes(Saved<T> saved) const;

  void unlabel_impossible(Index* labels, Index per_sample) const;

  Problem<T> problem_;
  const Kernels<T> kernels_;
  const Index batch_;
  Index threads_;
  bool is_simplified_ = false;
  Method method_ = Method::kAsPlanned;
  Workspace workspace_;
  Interrupts interrupts_;
  Route route_{};
  double* const totals_;  // One per sample.
};

}  // namespace fcl::tree_crf
