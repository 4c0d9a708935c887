// The boundary between the code that is compiled once and the kernels, which are compiled for each
// instruction set. A kernel returns false if a sample's own tree is not valid.
#pragma once

#include "crf/plan.h"
#include "runtime/interrupts.h"

namespace fcl::tree_crf {

// What a call did, for explain(). The counts are of edges in the upward passes.
struct Route {
  Algorithm algorithm;
  Index threads;
  Index sparse_edges;   // They went over the allowed pairs of a sparse table.
  Index redone_edges;   // Their product underflowed, and was redone in extended range.
  Index unknown_nodes;  // Their gold labels were summed out.
  bool binary_gave_up;
};

// An interrupted kernel returns early, and leaves its results unfinished.
template <class T>
struct Call {
  Structure structure;
  Scores<const T> scores;
  Plan plan;
  Workspace& workspace;
  Interrupts& interrupts;
  Route& route;
};

// Arrays with an entry per sample have room for the spare lanes of the last rows.
FCL_SHARED Index padded_batch(const Structure& structure) {
  return (structure.batch + 31) / 32 * 32;
}

// An impossible sample adds to no gradient, and NaN spreads over its own sample.
template <class T>
FCL_SHARED T scale_for(double total, T scale) {
  return __builtin_isfinite(total) ? scale : __builtin_isinf(total) ? 0 : T(__builtin_nan(""));
}

// Clearing a large gradient just before each part is used saves a pass over memory.
enum class Clearing { kDone, kAtEachStep, kAtEachBlock };

// Where a job adds the transitions' gradient: to totals of its own, in place, or nowhere.
template <class T>
struct TableGradient {
  double* totals;
  T* in_place;
  Clearing clearing;
  bool by_edge;  // Each edge of each sample gets a table, whatever tables the scores have.
};

template <class T>
FCL_SHARED void add_to(const TableGradient<T>& gradient, Index entry, double value) {
  if (gradient.totals) {
    gradient.totals[entry] += value;
  } else if (gradient.in_place) {
    gradient.in_place[entry] += T(value);
  }
}

// What a backward kernel gets. It fills the emissions' gradient and adds to the transitions', with
// each sample's terms multiplied by its scale.
template <class T>
struct Backward {
  const T* saved;
  const T* scales;
  T* of_emissions;
  const TableGradient<T>* of_tables;  // One per job.
};

// The planes that are saved: weights and sums, and then the marginals.
constexpr Index kValuePlanes = 2, kMarginalPlanes = 3;

// What every algorithm has. A sample's `total` is its log-partition, or NaN if it reads NaN or
// +inf. `saved` may be null.
template <class T>
struct SumKernels {
  bool (*log_partition)(const Call<T>&, double* totals, T* saved);
  bool (*gradients)(const Call<T>&, const Backward<T>&);
};

// The rest is for the general passes only.
template <class T>
struct MarginalKernels {
  // `result` may be null if `saved` is not.
  bool (*marginals)(const Call<T>&, double* totals, T* result, T* saved,
                    const TableGradient<T>& of_pairs);
  bool (*sample)(const Call<T>&, double* totals, const T* noise, Index draws, Index* labels);
};

// These start from what `marginals` has saved.
template <class T>
struct ExpectationKernels {
  bool (*entropy)(const Call<T>&, const T* saved, double* entropies);
  // Without `grad_marginals`, they are the gradients of the entropy.
  bool (*gradients)(const Call<T>&, const T* grad_marginals, const Backward<T>&);
};

// Here a sample's total tells only whether its best score is finite.
template <class T>
struct MaxKernels {
  bool (*decode)(const Call<T>&, double* totals, Index* labels);
  // The best score of each subtree given its top label, up to a constant for each node.
  bool (*beliefs)(const Call<T>&, double* totals, T* beliefs);
};

template <class T>
struct TreeKernels {
  Index lanes;
  SumKernels<T> sums;
  MarginalKernels<T> marginals;
};

template <class T>
struct ChainKernels {
  SumKernels<T> sums;
  bool (*decode)(const Call<T>&, double* totals, Index* labels);
};

// These return false if they give up. With `labels`, totals and gradients are those of the loss.
struct BinaryKernels {
  bool (*forward)(const Call<float>&, const Index* labels, double* totals, float* saved);
  bool (*gradients)(const Call<float>&, bool has_labels, const Backward<float>&);
  bool (*decode)(const Call<float>&, Index* labels);
};

template <template <class> class Group>
struct ByType {
  Group<float> of_floats;
  Group<double> of_doubles;
};

// Each group is defined in a file of its own, so that they compile in parallel.
#define FCL_DECLARE_CRF_KERNELS(target)                                            \
  namespace fcl::target::crf {                                                     \
  extern const tree_crf::ByType<tree_crf::TreeKernels> kTreeKernels;               \
  extern const tree_crf::ByType<tree_crf::ExpectationKernels> kExpectationKernels; \
  extern const tree_crf::ByType<tree_crf::MaxKernels> kMaxKernels;                 \
  extern const tree_crf::ByType<tree_crf::ChainKernels> kChainKernels;             \
  extern const tree_crf::BinaryKernels kBinaryKernels;                             \
  }

template <class T>
struct Kernels {
  const TreeKernels<T>& tree;
  const ExpectationKernels<T>& expectation;
  const MaxKernels<T>& maxima;
  const ChainKernels<T>& chain;
  const BinaryKernels& binary;
};

// Those of the instruction set in use.
template <class T>
Kernels<T> active_kernels();

}  // namespace fcl::tree_crf

#if defined(FCL_TARGET)
FCL_DECLARE_CRF_KERNELS(FCL_TARGET)
#endif
