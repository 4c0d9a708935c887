// Transforms taps to one line of points at a time: those that differ only along the last axis.
// A line stays in cache for a long stretch of the depth, which all the points together would not.
#pragma once

#include "conv/winograd/transforms.h"
#include "runtime/workspace.h"

namespace fcl::FCL_TARGET::conv {

class FilterLines {
 public:
  FilterLines(const Geometry& geometry, const Plan& plan, Workspace& workspace)
      : count(plan.axis[0].points * plan.axis[1].points),
        points(plan.axis[2].points),
        width_(geometry.axis[2].kernel),
        row_floats_(geometry.taps * kPanelFloats),
        along_line_(axis_function(plan.axis[2].algorithm, Domain::kTaps, Direction::kToPoints)),
        first_term_(allocate<Index>(workspace, count + 1)),
        terms_(allocate<Term>(
            workspace, count * most_terms(geometry, plan, 0) * most_terms(geometry, plan, 1))) {
    Index found = 0;
    for (Index line = 0; line < count; ++line) {
      first_term_[line] = found;
      for (Index depth = 0; depth < geometry.axis[0].kernel; ++depth) {
        const double outer =
            filter_entry(plan.axis[0].algorithm, line / plan.axis[1].points, depth);
        for (Index height = 0; outer != 0 && height < geometry.axis[1].kernel; ++height) {
          const double weight =
              outer * filter_entry(plan.axis[1].algorithm, line % plan.axis[1].points, height);
          const Index first_tap = (depth * geometry.axis[1].kernel + height) * width_;
          if (weight != 0) terms_[found++] = {first_tap * kPanelFloats, static_cast<float>(weight)};
        }
      }
    }
    first_term_[count] = found;
  }

  const Index count, points;

  // Reads `taps`, (rows, taps, one panel), and writes `rows` panels at each of the line's points.
  // Only the first `vectors` of each panel count.
  void transform(Index line, const float* taps, Index rows, Index vectors,
                 Elements<float> to) const {
    with_vectors(vectors, [&](auto count)
                              FCL_LAMBDA { transform<decltype(count){}>(line, taps, rows, to); });
  }

 private:
  // A line of taps, and its weight in a line of points.
  struct Term {
    Index offset;
    float weight;
  };

  // Along an axis with a Winograd algorithm, a point draws on every tap, and otherwise on one.
  static Index most_terms(const Geometry& geometry, const Plan& plan, int axis) {
    return plan.axis[axis].algorithm == kDirect ? 1 : geometry.axis[axis].kernel;
  }

  template <int Vectors>
  void transform(Index line, const float* taps, Index rows, Elements<float> to) const {
    if (along_line_ == nullptr) return sum_terms<Vectors>(line, taps, rows, to);
    constexpr Index kRows = 8, kStride = kRows * kPanelFloats;
    alignas(64) float sums[kMaxPoints * kStride];
    for (Index first = 0; first < rows; first += kRows) {
      const Index some = min(kRows, rows - first);
      sum_terms<Vectors>(line, taps + first * row_floats_, some, {sums, kStride});
      const Index run = Vectors == kPanelVectors ? some : 1;  // Whole panels leave no gaps.
      for (Index row = 0; row < some; row += run) {
        const Elements<float> part{to.data + (first + row) * kPanelFloats, to.stride};
        along_line_({{sums + row * kPanelFloats, kStride}, part, 1, 1, run * Vectors, points});
      }
    }
  }

  template <int Vectors>
  void sum_terms(Index line, const float* taps, Index rows, Elements<float> to) const {
    const Term* const terms = terms_ + first_term_[line];
    const auto sum = [&, row_floats = row_floats_, width = width_](auto count) FCL_LAMBDA {
      for (Index tap = 0; tap < width; ++tap) {
        const float* from = taps + tap * kPanelFloats;
        float* panel = to.data + tap * to.stride;
        for (Index row = 0; row < rows; ++row, from += row_floats, panel += kPanelFloats) {
          Floats sums[Vectors];
          unroll<Vectors>([&](auto vector) FCL_LAMBDA {
            sums[vector] = terms[0].weight * load(from + terms[0].offset + vector * kLanes);
          });
          for (Index term = 1; term < count; ++term) {
            unroll<Vectors>([&](auto vector) FCL_LAMBDA {
              sums[vector] +=
                  terms[term].weight * load(from + terms[term].offset + vector * kLanes);
            });
          }
          unroll<Vectors>([&](auto vector)
                              FCL_LAMBDA { store(panel + vector * kLanes, sums[vector]); });
        }
      }
    };
    const Index count = first_term_[line + 1] - first_term_[line];
    if (count == 3) return sum(Constant<3>{});
    sum(count);
  }

  const Index width_, row_floats_;
  const AxisFunction along_line_;
  Index* const first_term_;
  Term* const terms_;
};

}  // namespace fcl::FCL_TARGET::conv
