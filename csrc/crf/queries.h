// The tree CRF's entry points. Each plans its call, chooses among the kernels and finishes their
// results. ops/crf/problem.py describes those.
#pragma once

#include "crf/kernels.h"

namespace fcl::tree_crf {

// An array that a query leaves for its backward pass. `data` is null if nothing is to be kept.
template <class T>
struct Saved {
  T* data;
  Index size;
};

// What a saved array holds after its planes: values for each sample, and notes for the call. Chains
// use all but one of the former as room for a vector that runs past their last node.
constexpr Index kSavedPerSample = 1 + kWidestVectorBytes / sizeof(float), kSavedNotes = 3;

// One value per sample, or a single one for their sum or their mean.
template <class T>
struct Values {
  T* data;
  bool is_reduced, is_mean;
};

// Serves one query. Each returns false if a parent, count, edge type or label is out of range, or
// the parents form a cycle. It throws std::invalid_argument if `saved` does not fit, and
// Interrupted after Ctrl-C. A backward pass uses the forward pass's count of threads, since the
// order of the saved planes depends on that.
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
  bool decode(Index* labels);
  bool topk(Index k, T* scores, Index* labels);
  bool sample(const T* noise, Index draws, Index* labels);

  const Route& route() const { return route_; }

 private:
  // How the planes were filled.
  enum class Method { kAsPlanned, kBinary, kBinaryLoss };

  template <class Body>
  bool run(Choices choices, const Body& body);
  template <class Body>
  bool run_backward(Choices choices, Saved<const T> saved, Index planes, Scores<T> gradients,
                    const Body& body);
  template <class Body>
  bool try_binary(const Call<T>& call, const Body& body);

  bool find_log_partitions(const Call<T>& call, T* planes, Method* method);
  bool find_gradients(const Call<T>& call, Method method, const Backward<T>& backward);
  bool find_marginals(const Call<T>& call, T* result, T* planes, Saved<T> saved);
  T* find_scales(const T* saved_totals, Values<const T> grad);
  void write_notes(Saved<T> saved, Method method) const;
  void check_size(const Call<T>& call, Index size, Index planes) const;
  void unlabel_impossible(Index* labels, Index per_sample) const;

  Problem<T> problem_;
  const Kernels<T> kernels_;
  const Index batch_;
  Index threads_;
  Workspace workspace_;
  Interrupts interrupts_;
  Route route_{};
  double* const totals_;  // One per sample.
};

}  // namespace fcl::tree_crf
