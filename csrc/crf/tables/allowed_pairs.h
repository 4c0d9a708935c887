// A table as lists of its allowed pairs of labels, for the passes that go one term at a time.
#pragma once

#include "crf/layouts/block.h"
#include "crf/math/extended.h"

namespace fcl::FCL_TARGET::crf {

enum class GroupedBy { kParent, kChild };

// Each vector of one node's row has a list of *terms*. A term pairs that vector with one at some
// offset in the other node's row, and is left out if all those pairs are forbidden.
//
// With samples in the lanes, a term is one entry of the table. With labels in the lanes, it is a
// piece of a diagonal, so a banded table has few terms. Its offset then need not be a whole number
// of vectors, and the other row needs margins.
template <class Layout, class Semiring>
class AllowedPairs {
  using T = typename Layout::Scalar;
  using V = Vector<T>;
  static constexpr int kLanes = kLanesOf<T>, kLabels = kLanes / Layout::kSamples;  // In a vector.

 public:
  static Index most_terms(Index size) { return ceil_div(size, kLabels) * (size + kLabels - 1); }

  AllowedPairs(Workspace& workspace, Index size, GroupedBy grouping)
      : size_(size),
        own_stride_(grouping == GroupedBy::kParent ? size : 1),
        other_stride_(grouping == GroupedBy::kParent ? 1 : size),
        starts_(allocate<Index>(workspace, ceil_div(size, kLabels) + 1)),
        offsets_(allocate<std::int32_t>(workspace, most_terms(size))),
        weights_(allocate_extended<T>(workspace, most_terms(size) * kLabels + kLanes)) {}

  FCL_OUTLINE void build(const T* table) {
    T* scores = weights_.exponents;
    Index count = 0;
    for (Index first = 0; first < size_; first += kLabels) {
      starts_[first / kLabels] = count;
      const Index labels = min<Index>(kLabels, size_ - first);
      for (Index other = 1 - labels; other < size_; ++other) {
        const T* diagonal = table + first * own_stride_;
        T* term = scores + count * kLabels;
        for (int lane = 0; lane < kLabels; ++lane) term[lane] = -kInfinity<T>;
        bool is_allowed = false;
        for (Index lane = max<Index>(-other, 0); lane < min(labels, size_ - other); ++lane) {
          term[lane] = diagonal[lane * own_stride_ + (other + lane) * other_stride_];
          is_allowed |= term[lane] != -kInfinity<T>;
        }
        offsets_[count] = std::int32_t(other * Layout::kSamples);
        count += is_allowed;
      }
    }
    starts_[ceil_div(size_, kLabels)] = count_ = count;
    if constexpr (Semiring::kSums) exponentiate_terms();
  }

  Index count() const { return count_; }

  FCL_INLINE Range terms_of(Index at) const {
    return {starts_[at / kLanes], starts_[at / kLanes + 1]};
  }

  // Only those that reach some of the offsets in `wanted`.
  FCL_INLINE Range terms_of(Index at, Range wanted) const {
    const Range all = terms_of(at);
    return {first_from(all, wanted.begin - kLanes + 1), first_from(all, wanted.end)};
  }

  FCL_INLINE Index offset(Index term) const { return offsets_[term]; }
  FCL_INLINE V mantissa(Index term) const { return read(weights_.mantissas, term); }
  FCL_INLINE V exponent(Index term) const { return read(weights_.exponents, term); }  // Or score.

  // Calls add(entry of the table, value) with each pair's part of a vector per term.
  template <class Add>
  void scatter(const T* by_term, const Add& add) const {
    for (Index first = 0; first < size_; first += kLabels) {
      const Range terms = terms_of(first * Layout::kSamples);
      for (Index term = terms.begin; term < terms.end; ++term) {
        V values = load(by_term + term * kLanes);
        if (!any(values != 0)) continue;
        if constexpr (kLabels == 1) values = across_lanes(values, kSum);
        const Index other = offsets_[term] / Layout::kSamples;
        const Index end = min<Index>(kLabels, size_ - max(first, other));
        for (Index lane = max<Index>(-other, 0); lane < end; ++lane) {
          add((first + lane) * own_stride_ + (other + lane) * other_stride_, values[lane]);
        }
      }
    }
  }

 private:
  static FCL_INLINE V read(const T* values, Index term) {
    return kLabels == 1 ? broadcast(values[term]) : load(values + term * kLanes);
  }

  // A list is in the order of its offsets.
  FCL_INLINE Index first_from(Range terms, Index least_offset) const {
    if (terms.size() == 0 || offsets_[terms.begin] >= least_offset) return terms.begin;
    if (offsets_[terms.end - 1] < least_offset) return terms.end;
    for (Index left = terms.size(); left > 1; left -= left / 2) {
      terms.begin += offsets_[terms.begin + left / 2] < least_offset ? left / 2 : 0;
    }
    return terms.begin + 1;
  }

  // The offset that this takes out is the table's own, since both come of its largest score.
  void exponentiate_terms() {
    const Index size = count_ * kLabels;
    store(weights_.exponents + size, broadcast(-kInfinity<T>));
    exponentiate_row(weights_, round_up(size, kLanes));
  }

  const Index size_, own_stride_, other_stride_;
  Index* const starts_;  // Of each vector's list.
  std::int32_t* const offsets_;
  const ExtendedRow<T> weights_;
  Index count_ = 0;
};

}  // namespace fcl::FCL_TARGET::crf
