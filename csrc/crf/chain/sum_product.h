// The forward-backward algorithm for one chain.
//
// Every pair of labels is weighed in extended range. With so few labels that costs less than the
// wait for the step before, and it takes the same time whatever the scores are.
#pragma once

#include "crf/chain/chain.h"
#include "crf/passes/belief.h"

namespace fcl::FCL_TARGET::crf {

// Each edge, from the leaf on, saves its message before that is normalised: a sum and an exponent
// for each label of the parent, without padding. The last vector may run past them.
FCL_INLINE Index saved_per_chain(const Structure& structure) {
  return 2 * structure.nodes * structure.label_count + kWidestVectorBytes / sizeof(float);
}

template <class T, class Size>
class ChainSumProduct : Chain<T, Size> {
  using Base = Chain<T, Size>;
  using V = Vector<T>;
  using Layout = LabelsInLanes<T>;
  using Base::call, Base::each, Base::kSize, Base::kVectors, Base::layout, Base::size;

 public:
  ChainSumProduct(const Call<T>& call, Direction way)
      : Base(call),
        table_(allocate_extended<T>(call.workspace, size * kSize)),
        start_(call, layout, call.scores.start),
        end_(call, layout, call.scores.end) {
    this->copy_table(way == Direction::kUp, table_.exponents);
    table_offset_ = exponentiate_row(table_, size * kSize);
    if (way == Direction::kUp) report_if_huge(broadcast(table_offset_), call.route);
  }

  FCL_OUTLINE double log_partition(Index sample, T* saved) {
    const Index count = this->begin_sample(sample), labels = size;
    if (count == 0) return 0;
    double total =
        double(start_.offset) + end_.offset + (count > 1 ? double(table_offset_) * (count - 1) : 0);
    double exponent_total = 0;
    const ExtendedRow<T> table = table_;
    Row incoming = read(end_.row);
    for (Index depth = count - 1; depth > 0; --depth) {
      if (this->is_interrupted(depth)) return 0;
      Row belief;
      total += find_belief(depth, incoming, belief);
      V tops[kVectors], sums[kVectors] = {};
      const auto exponent = [&](Index child, Index at) FCL_LAMBDA {
        return load(table.exponents + child * kSize + at) + belief.exponents[child];
      };
      each([&](auto i, Index at) FCL_LAMBDA { tops[i] = exponent(0, at); });
      for (Index child = 1; child < labels; ++child) {
        each([&](auto i, Index at) FCL_LAMBDA { tops[i] = max(exponent(child, at), tops[i]); });
      }
      each([&](auto i, Index at) FCL_LAMBDA {
        sums[i] = reduce({0, labels}, V{}, kSum, [&](Index child) FCL_LAMBDA {
          return load(table.mantissas + child * kSize + at) * belief.mantissas[child] *
                 power_of_two(exponent(child, at) - tops[i]);
        });
      });
      if (saved) {
        each([&](auto i, Index at) FCL_LAMBDA { store(saved + at, sums[i]); });
        each([&](auto i, Index at) FCL_LAMBDA { store(saved + labels + at, tops[i]); });
        saved += 2 * labels;
      }
      exponent_total += finish_message(depth, sums, tops, incoming);
    }
    V weights[kVectors];
    total += find_root_weights(incoming, weights);
    return add_exponent(total + logarithm(sum_of(weights))[0], exponent_total);
  }

  FCL_OUTLINE void gradients(Index sample, const T* saved, T scale, T* of_emissions,
                             const TableGradient<T>& of_table) {
    const Index count = this->begin_sample(sample), labels = size, nodes = call.structure.nodes;
    if (count < nodes) clear(of_emissions + sample * nodes * labels, nodes * labels);
    if (count == 0) return;
    const ExtendedRow<T> table = table_;
    // The message that reaches the node at this depth.
    const auto read_message = [&](Index depth, V(&sums)[kVectors], V(&tops)[kVectors]) FCL_LAMBDA {
      if (depth == count - 1) return read(end_.row);
      const T* row = saved + 2 * labels * (count - 2 - depth);
      each([&](auto i, Index at) FCL_LAMBDA {
        sums[i] = max(layout.pad(load(row + at), at), V{});
        tops[i] = layout.pad(load(row + labels + at), at);
      });
      Row incoming;
      finish_message(depth + 1, sums, tops, incoming);
      return incoming;
    };
    V shares[kVectors], sums[kVectors] = {}, tops[kVectors] = {};
    find_root_weights(read_message(0, sums, tops), shares);
    T pair_sums[kSize * kSize] = {};
    const Index in_order = count == nodes && !call.structure.reverse ? nodes - kSize : 0;
    for (Index depth = 0;;) {
      const V sum = sum_of(shares), divisor = sum > 0 ? sum : T(1);
      T marginals[kSize], ratios[kSize], exponents[kSize];
      each([&](auto i, Index at)
               FCL_LAMBDA { store(marginals + at, shares[i] / divisor * scale); });
      if (depth < in_order) {  // Later nodes overwrite the padding.
        copy_row(of_emissions + (sample * nodes + depth) * labels, marginals, Size{});
      } else {
        layout.write(of_emissions, this->edge_at(depth), Size{},
                     [&](Index at) FCL_LAMBDA { return load(marginals + at); });
      }
      if (++depth == count || this->is_interrupted(depth)) break;
      if (depth % kStepsPerFlush == 0) flush(pair_sums, scale, of_table);
      if (depth % kStepsPerNormalising == 1)
        each([&](auto i, Index) FCL_LAMBDA { shares[i] /= divisor; });

      each([&](auto i, Index at) FCL_LAMBDA {
        store(ratios + at, shares[i] * (1 / max(sums[i], broadcast(kLeastNormal<T>))));
        store(exponents + at, tops[i]);
      });
      Row belief;
      find_belief(depth, read_message(depth, sums, tops), belief);
      each([&](auto i, Index at) FCL_LAMBDA {
        const V mantissa = load(belief.mantissas + at), exponent = load(belief.exponents + at);
        shares[i] = reduce({0, labels}, V{}, kSum, [&](Index parent) FCL_LAMBDA {
          const Extended<V> entry = table.at(parent * kSize + at);
          const V pair = entry.mantissa * mantissa *
                         power_of_two(entry.exponent + exponent - exponents[parent]) *
                         ratios[parent];
          store(pair_sums + parent * kSize + at, load(pair_sums + parent * kSize + at) + pair);
          return pair;
        });
      });
    }
    if (count > 1) flush(pair_sums, scale, of_table);
  }

 private:
  // Messages and marginals are mostly carried on as they come, which shortens the wait. In 4 steps,
  // mantissas grow by at most 2^20, exponents stay exact, and marginals drift by a few roundings.
  static constexpr Index kStepsPerNormalising = 4;
  static constexpr Index kStepsPerFlush = 256;  // A sum of this many floats is good to about 1e-6.

  struct Row {
    T mantissas[kSize], exponents[kSize];

    FCL_INLINE ExtendedRow<T> rows() { return {mantissas, exponents}; }
  };

  static FCL_INLINE Row read(ExtendedRow<T> source) {
    Row row;
    copy_row(row.mantissas, source.mantissas, Size{});
    copy_row(row.exponents, source.exponents, Size{});
    return row;
  }

  static FCL_INLINE V sum_of(const V (&row)[kVectors]) {
    return across_lanes(kVectors == 1 ? row[0] : row[0] + row[kVectors - 1], kSum);
  }

  // Returns the exponent that it has taken out.
  static FCL_INLINE T finish_message(Index depth, const V (&sums)[kVectors],
                                     const V (&tops)[kVectors], Row& message) {
    if (depth % kStepsPerNormalising != 1) {
      each([&](auto i, Index at) FCL_LAMBDA { message.rows().set(at, {sums[i], tops[i]}); });
      return 0;
    }
    const V top = Base::largest_of(tops);
    each([&](auto i, Index at) FCL_LAMBDA {
      const Extended<V> parts = split(sums[i]);
      message.rows().set(at, {parts.mantissa, tops[i] - finite(top) + parts.exponent});
    });
    return top[0];
  }

  FCL_INLINE void store_belief(const Belief<Layout>& belief, Row& result) const {
    belief.for_each(layout, Size{},
                    [&](Index at, Extended<V> found) FCL_LAMBDA { result.rows().set(at, found); });
  }

  // Returns what it has taken out in log space: 0 unless a score is huge, and +inf if one is NaN.
  // Its test needs no maximum across the lanes.
  FCL_INLINE double find_belief(Index depth, Row incoming, Row& result) {
    const T* emissions = layout.read(this->edge_at(depth), scratch_);
    store_belief({emissions, incoming.rows().view(), V{}}, result);
    MaskOf<V> is_high{}, is_moderate{};
    each([&](auto, Index at) FCL_LAMBDA {
      is_high |= !(load(result.exponents + at) <= kLargestExponent<T>);
      is_moderate |= load(result.exponents + at) >= -kLargestExponent<T>;
    });
    if (__builtin_expect(!any(is_high) && any(is_moderate), true)) return 0;
    Row copy = read(incoming.rows()),
        shifted;  // So that the usual path can keep its rows in registers.
    const double offset = find_huge_belief(emissions, copy, shifted);
    result = read(shifted.rows());
    return offset;
  }

  FCL_OUTLINE double find_huge_belief(const T* emissions, Row& incoming, Row& result) {
    double offset = 0;
    Belief<Layout> belief{emissions, incoming.rows().view(), V{}};
    belief.find_top(layout, Size{}, scratch_, kSize, call.route,
                    [&](V scores, V exponents)
                        FCL_LAMBDA { offset = add_exponent(scores[0], exponents[0]); });
    store_belief(belief, result);
    return belief.top[0] == kInfinity<T> ? kInfinity<double> : offset;
  }

  // Returns the logarithm of what it has taken out.
  FCL_OUTLINE double find_root_weights(Row incoming, V (&weights)[kVectors]) {
    for (Index at = 0; at < kSize; ++at) {
      incoming.mantissas[at] *= start_.row.mantissas[at];
      incoming.exponents[at] += start_.row.exponents[at];
    }
    Row belief;
    const double offset = find_belief(0, incoming, belief);
    each([&](auto i, Index at) FCL_LAMBDA { weights[i] = load(belief.exponents + at); });
    const V top = this->largest_of(weights);
    each([&](auto i, Index at) FCL_LAMBDA {
      weights[i] = load(belief.mantissas + at) * power_of_two(weights[i] - finite(top));
    });
    return add_exponent(offset, top[0]);
  }

  FCL_OUTLINE void flush(T* pair_sums, T scale, const TableGradient<T>& of_table) const {
    for (Index parent = 0; parent < size; ++parent) {
      for (Index child = 0; child < size; ++child) {
        add_to(of_table, parent * size + child, double(pair_sums[parent * kSize + child]) * scale);
      }
    }
    clear(pair_sums, size * kSize);
  }

  const ExtendedRow<T>
      table_;  // A row for each label: of the child going up, of the parent going down.
  const BoundaryMessage<Layout> start_, end_;
  T table_offset_;
  T scratch_[2 * kSize];
};

}  // namespace fcl::FCL_TARGET::crf
