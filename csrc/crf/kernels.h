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
  bool met_huge_score;    // A huge positive score was taken out of its row or its table.
  bool declined;          // That score was not an emission. The results are then of no use.
  bool repeated_forward;  // A backward pass could not use what another instruction set had saved.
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

// Two planes hold the messages (passes/extended_edge.h). The third holds the marginals, or for the
// gradient of the log-partition the sums of the edges that were redone, and is seldom touched then.
constexpr Index kSavedPlanes = 3;

// What a saved array holds after its planes: values for each sample, and notes for the call. Chains
// use all but one of the former as room for a vector that runs past their last node.
constexpr Index kSavedPerSample = 1 + kWidestVectorBytes / sizeof(float), kSavedNotes = 4;

// What this plan needs. saved_size in cpu.py is at least that on any machine.
template <class T>
FCL_SHARED Index saved_size(const Call<T>& call) {
  const Structure& structure = call.structure;
  const bool is_packed = call.plan.algorithm == Algorithm::kChain;
  const Index plane =
      structure.nodes * call.plan.rows * (is_packed ? structure.label_count : call.plan.row_size);
  return kSavedPlanes * plane + kSavedPerSample * structure.batch + kSavedNotes;
}

// What every algorithm has. A sample's `total` is its log-partition, or NaN if it reads NaN or
// +inf. `saved` may be null.
template <class T>
struct SumKernels {
  bool (*log_partition)(const Call<T>&, double* totals, T* saved);
  bool (*gradients)(const Call<T>&, const Backward<T>&);
};

// Any of these may be null, but not both `of_nodes` and `saved`.
template <class T>
struct Marginals {
  T *of_nodes, *of_pairs, *saved;
  bool may_get_huge_gradient;
};

// The rest is for the general passes only.
template <class T>
struct MarginalKernels {
  bool (*marginals)(const Call<T>&, double* totals, const Marginals<T>&);
  bool (*sample)(const Call<T>&, double* totals, const T* noise, Index draws, Index* labels);
};

// Arrays like the emissions. Without `of_labels`, a labelling's reward is its surprisal, whose
// expectation is the entropy. `of_beliefs` is an optional gradient of each node's log-belief.
template <class T>
struct Rewards {
  const T *of_labels, *of_beliefs;
};

// These start from what `marginals` has saved.
template <class T>
struct ExpectationKernels {
  bool (*entropy)(const Call<T>&, const T* saved, double* entropies);
  bool (*gradients)(const Call<T>&, Rewards<T>, const Backward<T>&);  // Of the expected reward.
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

  const SumKernels<T>& sums(const Plan& plan) const {
    return plan.algorithm == Algorithm::kChain ? chain.sums : tree.sums;
  }
};

// Those of the instruction set in use.
template <class T>
Kernels<T> active_kernels();

}  // namespace fcl::tree_crf

#if defined(FCL_TARGET)
FCL_DECLARE_CRF_KERNELS(FCL_TARGET)
#endif
