// Transforms taps to one line of points at a time: those that differ only along the last axis.
// A line is small enough to stay in cache for a long stretch of the depth, and all points are not.
#pragma once

#include "rnn/buffers.h"

namespace fcl::FCL_TARGET {

class FilterLines {
 public:
  FilterLines(const Layer& layer, const Plan& plan)
      : count(plan.axis[0].points * plan.axis[1].points),
        points(plan.axis[2].points),
        layer_(layer),
        plan_(plan) {
    unroll<kWinogradCount>([&](auto algorithm) {
      using Passes = MatrixPasses<decltype(algorithm){}, &Winograd::filter>;
      for (int axis = 0; axis < kAxes; ++axis) {
        if (algorithm == plan.axis[axis].algorithm) matrices_[axis] = &Passes::kMatrix;
      }
      if (algorithm == plan.axis[2].algorithm) along_line_ = Passes::to_points;
    });
  }

  const Index count, points;

  // Reads `taps`, (rows, taps, one block), and writes `rows` blocks at each of the line's points.
  void transform(Index line, const float* taps, Index rows, Elements<float> to) const {
    Term terms[kMaxTerms];
    const Index term_count = find_terms(line, terms);
    if (along_line_ == nullptr) return sum_terms(terms, term_count, taps, rows, to);
    constexpr Index kRows = 8;
    alignas(64) float sums[kMaxPoints * kRows * kBlockFloats];
    for (Index first = 0; first < rows; first += kRows) {
      const Index some = min(kRows, rows - first);
      sum_terms(terms, term_count, taps + first * layer_.taps * kBlockFloats, some,
                {sums, kRows * kBlockFloats});
      along_line_({{sums, kRows * kBlockFloats},
                   {to.data + first * kBlockFloats, to.stride},
                   1,
                   1,
                   some * kBlockVectors,
                   points});
    }
  }

 private:
  // Along an axis with a Winograd algorithm, a point draws on every tap, and otherwise on one.
  static constexpr int kMaxTerms = kMaxPoints * kMaxPoints;

  // A line of taps, and its weight in a line of points.
  struct Term {
    Index offset;
    float weight;
  };

  double weight_of(int axis, Index point, Index tap) const {
    return matrices_[axis] ? entry_of(*matrices_[axis], point, tap) : point == tap;
  }

  Index find_terms(Index line, Term* terms) const {
    Index found = 0;
    for (Index depth = 0; depth < layer_.kernel[0]; ++depth) {
      const double depth_weight = weight_of(0, line / plan_.axis[1].points, depth);
      for (Index height = 0; depth_weight != 0 && height < layer_.kernel[1]; ++height) {
        const double weight = depth_weight * weight_of(1, line % plan_.axis[1].points, height);
        const Index first_tap = (depth * layer_.kernel[1] + height) * layer_.kernel[2];
        if (weight != 0) terms[found++] = {first_tap * kBlockFloats, static_cast<float>(weight)};
      }
    }
    return found;
  }

  void sum_terms(const Term* terms, Index term_count, const float* taps, Index rows,
                 Elements<float> to) const {
    const auto sum = [&, row_floats = layer_.taps * kBlockFloats,
                      width = layer_.kernel[2]](auto count) FCL_LAMBDA {
      for (Index tap = 0; tap < width; ++tap) {
        const float* from = taps + tap * kBlockFloats;
        float* block = to.data + tap * to.stride;
        for (Index row = 0; row < rows; ++row, from += row_floats, block += kBlockFloats) {
          Floats sums[kBlockVectors];
          unroll<kBlockVectors>([&](auto vector) FCL_LAMBDA {
            sums[vector] = terms[0].weight * load(from + terms[0].offset + vector * kLanes);
          });
          for (Index term = 1; term < count; ++term) {
            unroll<kBlockVectors>([&](auto vector) FCL_LAMBDA {
              sums[vector] +=
                  terms[term].weight * load(from + terms[term].offset + vector * kLanes);
            });
          }
          unroll<kBlockVectors>([&](auto vector)
                                    FCL_LAMBDA { store(block + vector * kLanes, sums[vector]); });
        }
      }
    };
    if (term_count == 3) return sum(Constant<3>{});
    sum(term_count);
  }

  const Layer& layer_;
  const Plan& plan_;
  const PointMatrix* matrices_[kAxes] = {};  // Null for the direct product.
  AxisFunction along_line_ = nullptr;
};

}  // namespace fcl::FCL_TARGET
