// A whole table in extended range, for the sums of a dense table that underflow.
#pragma once

#include "crf/layouts/block.h"
#include "crf/math/extended.h"

namespace fcl::FCL_TARGET::crf {

// It has a padded row for each label of the child on the way up, and of the parent on the way down.
template <class Layout>
class ExtendedTable {
  using T = typename Layout::Scalar;
  using V = Vector<T>;
  static constexpr int kLanes = kLanesOf<T>, kSamples = Layout::kSamples;

 public:
  ExtendedTable(Workspace& workspace, Index size)
      : size_(size),
        stride_(spaced<T>(round_up(size, kLanes))),
        weights_(allocate_extended<T>(workspace, size * stride_)) {}

  FCL_OUTLINE void build(const T* scores, Direction way) {
    const Index size = size_, count = size * stride_;
    const Index row_step = way == Direction::kUp ? 1 : size,
                step = way == Direction::kUp ? size : 1;
    fill_row(weights_.exponents, count, -kInfinity<T>);
    for (Index row = 0; row < size; ++row) {
      for (Index label = 0; label < size; ++label)
        weights_.exponents[row * stride_ + label] = scores[row * row_step + label * step];
    }
    exponentiate_row(weights_, count);
    const V highest =
        largest_in_row<T>(count, [&](Index at) { return load(weights_.exponents + at); });
    const V lowest = smallest_in_row<T>(count, [&](Index at) {
      const V exponent = load(weights_.exponents + at);
      return exponent > -kInfinity<T> ? exponent : kInfinity<T>;
    });
    range_ = max(across_lanes(highest, kLargest)[0] - across_lanes(lowest, kSmallest)[0] + 1, T(0));
  }

  // No allowed pair's weight is below 2^-range() times the largest.
  T range() const { return range_; }

  // On the way up, fills `result` with the messages to Vectors vectors of the parent's labels, from
  // `at` on. A mantissa is not normalised, and is 0 if nothing is allowed.
  template <int Vectors>
  FCL_INLINE void send(ExtendedRow<T> belief, Index at, ExtendedRow<T> result) const {
    const ExtendedRow<T> columns = weights_ + at / kSamples;
    const auto for_each_term = [&, size = size_, stride = stride_](const auto& body) FCL_LAMBDA {
      for (Index child = 0; child < size; ++child) {
        const V mantissa = of_label(belief.mantissas, child),
                exponent = of_label(belief.exponents, child);
        unroll<Vectors>([&](auto i) FCL_LAMBDA {
          const ExtendedRow<T> weight = columns + child * stride + i * (kLanes / kSamples);
          body(i, entry(weight.mantissas) * mantissa, entry(weight.exponents) + exponent);
        });
      }
    };
    V tops[Vectors], sums[Vectors] = {};
    unroll<Vectors>([&](auto i) FCL_LAMBDA { tops[i] = broadcast(-kInfinity<T>); });
    for_each_term([&](auto i, V, V exponent) FCL_LAMBDA { tops[i] = max(exponent, tops[i]); });
    for_each_term([&](auto i, V mantissa, V exponent)
                      FCL_LAMBDA { sums[i] += mantissa * power_of_two(exponent - tops[i]); });
    unroll<Vectors>([&](auto i) FCL_LAMBDA { result.set(at + i * kLanes, {sums[i], tops[i]}); });
  }

  // On the way down with labels in the lanes. Fills `pairs` with the marginal of the parent's label
  // times the probability of each of the child's, given it.
  FCL_INLINE void divide_marginal(Index parent, T marginal, ExtendedRow<T> belief, T* pairs) const {
    const ExtendedRow<T> row = weights_ + parent * stride_;
    const auto exponent = [&](Index at) FCL_LAMBDA {
      return load(row.exponents + at) + load(belief.exponents + at);
    };
    const V top = across_lanes(largest_in_row<T>(size_, exponent), kLargest);
    V sum{};
    for (Index at = 0; at < size_; at += kLanes) {
      const V term =
          load(row.mantissas + at) * load(belief.mantissas + at) * power_of_two(exponent(at) - top);
      store(pairs + at, term);
      sum += term;
    }
    sum = across_lanes(sum, kSum);
    const V factor = sum > 0 ? marginal / sum : V{};
    for (Index at = 0; at < size_; at += kLanes) store(pairs + at, load(pairs + at) * factor);
  }

 private:
  // Whichever axis is in the lanes is loaded, and the other is broadcast.
  static FCL_INLINE V entry(const T* weight) {
    return kSamples == 1 ? load(weight) : broadcast(*weight);
  }
  static FCL_INLINE V of_label(const T* row, Index label) {
    return kSamples == 1 ? broadcast(row[label]) : load(row + label * kLanes);
  }

  const Index size_, stride_;
  const ExtendedRow<T> weights_;
  T range_ = 0;
};

}  // namespace fcl::FCL_TARGET::crf
