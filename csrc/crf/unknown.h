// The CRF over the nodes whose gold labels are not known, given the labels that are.
//
// An edge between two such nodes stays an edge. An edge to a known label becomes part of the
// node's emissions: one row or one column of its table. The usual kernels then do the rest.
#pragma once

#include "crf/kernels.h"

namespace fcl::tree_crf {

// One per sample.
template <class T>
double* find_log_partitions(const Call<T>& call);

// Subtracts their gradient, times `scales`, from the tables'. Returns that of the emissions,
// negated.
template <class T>
const T* subtract_table_gradients(const Call<T>& call, const T* scales,
                                  const TableGradient<T>* of_tables);

template <class T>
class UnknownLabels {
 public:
  // No sample has more than `most` such nodes.
  UnknownLabels(const Call<T>& call, GoldLabels given, Index most);

  const double* log_partitions() const;

  // At most `jobs` may add to the tables' gradient at a time.
  void subtract_gradient(const T* scales, T* of_emissions, const TableGradient<T>* of_tables,
                         Index jobs) const;

 private:
  void build(Index sample, double* rows);
  Call<T> plan_call(Index threads) const;

  // Calls body(slot, offset, stride) for each edge between a known label and the node in `slot`.
  // Its scores lie in the transitions, `stride` apart from `offset` on.
  template <class Body>
  void for_each_known_neighbour(Index sample, const Body& body) const;

  const Call<T>& whole_;
  const GoldLabels given_;
  const Index most_;
  Index* const slots_;  // (batch, nodes): each node's place in the smaller CRF, or -1.
  // The smaller CRF, with `most_` nodes a sample.
  Index *const nodes_, *const parents_, *const edge_types_;
  std::uint8_t* const mask_;
  T* const emissions_;
  double* const offsets_;  // What has been taken out of each sample's emissions.
};

}  // namespace fcl::tree_crf
