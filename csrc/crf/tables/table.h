// A table of transition scores, in the forms that the passes read.
#pragma once

#include "crf/tables/allowed_pairs.h"
#include "crf/tables/extended_table.h"

namespace fcl::FCL_TARGET::crf {

// For sums, exp(score[p][k]) = exp(offset) * factors[p] * weights[p][k], and each row's largest
// weight is 1, even if its factor is 0. For maxima, the weights are the scores. In both, a table
// with NaN or +inf has an offset of +inf.
template <class Layout, class Semiring>
class Table {
  using T = typename Layout::Scalar;
  using V = Vector<T>;
  using Pairs = AllowedPairs<Layout, Semiring>;
  static constexpr int kLanes = kLanesOf<T>;

 public:
  Table(const Call<T>& call, Direction way, const T* caps, bool has_surprisals)
      : weights(allocate_table(call, true)),
        surprisals(allocate_table(call, has_surprisals)),
        factors(allocate_extended<T>(call.workspace, call.plan.row_size)),
        size_(call.structure.label_count),
        row_size_(call.plan.row_size),
        is_upward_(way == Direction::kUp),
        may_be_sparse_(call.plan.reuses_tables),
        caps_(caps),
        tops_(allocate<T>(call.workspace, round_up(size_, kLanes))),
        by_parent_(call.workspace, size_, GroupedBy::kParent),
        by_child_(call.workspace, is_upward_ ? 0 : size_, GroupedBy::kChild),
        extended_(call.workspace, Semiring::kSums ? size_ : 0) {}

  // The rows of `scores` must be safe to read in whole vectors, and must stay as they are.
  FCL_OUTLINE void prepare(const Layout& layout, const T* scores, Index new_index) {
    index = new_index;
    scores_ = scores;
    has_by_parent_ = has_by_child_ = has_extended_ = false;
    is_upward_&& Layout::kSamples == 1 ? prepare_transposed() : prepare_as_it_is();
    if (surprisals.data) find_surprisals();
    is_sparse = may_be_sparse_ && has_few_terms();
    if (!is_upward_) return;
    const Index padded = round_up(size_, kLanes);
    if constexpr (Semiring::kSums) {
      layout.spread(tops_, tops_ + padded, factors.exponents);
      offset = exponentiate_row(factors, row_size_);
    } else {
      offset = 0;
      for (Index at = 0; at < size_; at += kLanes) {
        if (any(load_padded(tops_ + at, size_ - at, tops_ + padded) == kInfinity<T>))
          offset = kInfinity<T>;
      }
    }
  }

  // Most tables never need these, so they are built on first use.
  FCL_INLINE const Pairs& by_parent() {
    if (!std::exchange(has_by_parent_, true)) by_parent_.build(scores_);
    return by_parent_;
  }
  FCL_INLINE const Pairs& by_child() {
    if (!std::exchange(has_by_child_, true)) by_child_.build(scores_);
    return by_child_;
  }
  FCL_INLINE const ExtendedTable<Layout>& extended() {
    if (!std::exchange(has_extended_, true))
      extended_.build(scores_, is_upward_ ? Direction::kUp : Direction::kDown);
    return extended_;
  }

  Index index = -1;  // In the transitions.
  // [parent's label][child's label], or the transpose on the way up with labels in the lanes.
  const PaddedTable<T> weights;
  const PaddedTable<T> surprisals;  // Each weight times minus its logarithm, for the entropy.
  bool is_sparse = false;           // Is it quicker to go over its allowed pairs than to multiply?
                                    // Only on the way up.
  const ExtendedRow<T> factors;
  T offset = 0;

 private:
  // How many steps of a matrix product take as long as one term. For sums, a term takes about 20
  // instructions on the way up and down, against three multiply-adds.
  static constexpr Index kStepsPerTerm = Semiring::kSums ? 6 : 2;

  static PaddedTable<T> allocate_table(const Call<T>& call, bool is_needed) {
    const Index size = call.structure.label_count, stride = spaced<T>(round_up(size, kLanes));
    return {is_needed ? allocate<T>(call.workspace, size * stride) : nullptr, size, stride};
  }

  // The minimum is for NaN, which comes of an infinite score that is also the top.
  static FCL_INLINE V below(V scores, V top) { return min(scores - top, V{}); }

  // Counting the allowed pairs first dismisses a dense table after a few rows.
  bool has_few_terms() {
    const Index most_terms = size_ * (row_size_ / kLanes) / kStepsPerTerm;
    const Index most_pairs = most_terms * (kLanes / Layout::kSamples);
    std::int32_t pairs = 0;
    for (const T* row = scores_; row != scores_ + size_ * size_; row += size_) {
      for (Index label = 0; label < size_; ++label) pairs += row[label] != -kInfinity<T>;
      if (pairs > most_pairs) return false;
    }
    return by_parent().count() <= most_terms;
  }

  FCL_INLINE void prepare_as_it_is() const {
    const auto [data, size, stride] = weights;
    const T* scores = scores_;
    for (Index first = 0; first < size; first += kLanes) {
      const Index end = min(first + kLanes, size);
      for (Index parent = first; parent < end; ++parent, scores += size) {
        const auto read = [&](Index at)
                              FCL_LAMBDA { return min(load(scores + at), load(caps_ + at)); };
        V top = read(0);
        for (Index at = kLanes; at < size; at += kLanes) top = max(top, read(at));
        top = across_lanes(top, kLargest);
        tops_[parent] = top[0];
        for (Index at = 0; at < size; at += kLanes) {
          store(data + parent * stride + at, Semiring::kSums ? below(read(at), top) : read(at));
        }
      }
      if constexpr (Semiring::kSums) {
        exponentiate(data + first * stride, end - first, round_up(size, kLanes), stride);
      }
    }
  }

  // A vector holds several of the parent's labels, so their tops need no work across lanes.
  FCL_INLINE void prepare_transposed() const {
    const Index size = size_, stride = weights.stride;
    // The hardware does not see that the rows of a square, and so of the next, lie end to end.
    constexpr int kSquareLines = (kLanes * sizeof(V) + 63) / 64;
    Lookahead ahead{address_of(scores_, kLanes * size + 256), kLanes * sizeof(V)};
    for (Index parent = 0; parent < size; parent += kLanes) {
      const T* rows[kLanes];
      unroll<kLanes>([&](auto lane) FCL_LAMBDA {
        rows[lane] = scores_ + min(parent + lane, size - 1) * size;
      });
      T* column = weights.data + parent;
      const V cap = load(caps_ + parent);
      V top = broadcast(-kInfinity<T>);
      for (Index child = 0; child < size; child += kLanes) {
        ahead.fetch<Cache::kL1, kSquareLines>();
        V square[kLanes];
        unroll<kLanes>([&](auto lane) FCL_LAMBDA { square[lane] = load(rows[lane] + child); });
        transpose(square);
        unroll<kLanes>([&](auto lane) FCL_LAMBDA {
          if (child + lane >= size) return;
          const V values = min(square[lane], cap);
          top = max(top, values);
          store(column + (child + lane) * stride, values);
        });
      }
      store(tops_ + parent, top);
      if constexpr (Semiring::kSums) {
        const auto entry = [&](Index at)
                               FCL_LAMBDA { return column + std::uint64_t(at) / kLanes * stride; };
        apply_in_groups<T>(
            size * kLanes, [&](Index at) FCL_LAMBDA { return below(load(entry(at)), top); },
            kExponentials, [&](Index at, V values) FCL_LAMBDA { store(entry(at), values); });
      }
    }
  }

  FCL_OUTLINE void find_surprisals() const {
    for (Index row = 0; row < size_ * weights.stride; row += weights.stride) {
      for (Index at = row; at < row + size_; at += kLanes) {
        const V weight = load(weights.data + at);
        store(surprisals.data + at, -weight * logarithm(weight));
      }
    }
  }

  const Index size_, row_size_;
  const bool is_upward_, may_be_sparse_;
  const T* const caps_;
  T* const tops_;  // The largest score for each label of the parent.
  const T* scores_ = nullptr;
  Pairs by_parent_, by_child_;
  ExtendedTable<Layout> extended_;
  bool has_by_parent_ = false, has_by_child_ = false, has_extended_ = false;
};

}  // namespace fcl::FCL_TARGET::crf
