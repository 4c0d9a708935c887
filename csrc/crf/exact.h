// An edge in log space and double precision, one entry at a time, for the sums that underflow.
#pragma once

#include "crf/layout.h"

namespace fcl::FCL_TARGET::crf {

// Underflow takes less than the smallest normal number from each term, which a sum above this
// cannot notice. A smaller one is lost, and is redone here.
template <class T>
constexpr T kLeastSum = T(sizeof(T) == 4 ? 1e-25 : 1e-280);

template <class Layout, class T = typename Layout::Scalar>
struct ExactEdge {
  const T* table;
  const T *emissions, *incoming;  // Rows.
  Index size;
  Samples linked;

  // Calls body(label, lane, its offset in a row) for the parent's labels in the linked samples.
  template <class Body>
  void for_each_parent(const Body& body) const {
    for (int lane = 0; lane < Layout::kSamples; ++lane) {
      for (Index parent = 0; parent < size && linked >> lane & 1; ++parent) {
        body(parent, lane, Layout::offset(parent, lane));
      }
    }
  }

  double term(Index parent, Index label, int lane) const {
    const Index at = Layout::offset(label, lane);
    return double(table[parent * size + label]) + emissions[at] + incoming[at];
  }

  // The message to one label of the parent.
  double log_sum(Index parent, int lane) const {
    double top = -kInfinity<double>, sum = 0;
    for (Index label = 0; label < size; ++label) top = max(top, term(parent, label, lane));
    if (top == -kInfinity<double>) return top;
    for (Index label = 0; label < size; ++label) {
      const double gap = term(parent, label, lane) - top;
      if (gap > -40) sum += gap < 0 ? __builtin_exp(gap) : 1;  // The rest are below rounding.
    }
    return sum > 1 ? top + __builtin_log(sum) : top;
  }

  // For the parent's labels that `is_lost` picks by their offset in a row, calls
  // body(that offset, the child label's, the entry in the table, P(child's label | parent's)).
  template <class IsLost, class Body>
  void for_each_pair(const IsLost& is_lost, const Body& body) const {
    for_each_parent([&](Index parent, int lane, Index parent_at) {
      if (!is_lost(parent_at)) return;
      const double message = log_sum(parent, lane);
      for (Index label = 0; label < size; ++label) {
        const double gap = term(parent, label, lane) - message;
        if (!(gap > kLeastExponent<T>)) continue;
        body(parent_at, Layout::offset(label, lane), parent * size + label, __builtin_exp(gap));
      }
    });
  }
};

}  // namespace fcl::FCL_TARGET::crf
