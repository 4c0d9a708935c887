// Moves patches, taps and outputs to and from the Winograd domain, one axis at a time.
#pragma once

#include "rnn/plan.h"
#include "rnn/winograd.h"
#include "simd/vectors.h"

namespace fcl::FCL_TARGET {

constexpr Index kBlockFloats = kBlockVectors * kLanes;
constexpr int kBlockLines = kBlockFloats * sizeof(float) / 64;

// An array of elements `stride` floats apart, each a run of vectors.
template <class T>
struct Elements {
  T* data;
  Index stride;
};

// One axis of a transform, over elements indexed (outer, axis, inner).
struct AxisPass {
  Elements<const float> from;
  Elements<float> to;
  Index outer, inner, vectors, points;
};
using AxisFunction = void (*)(const AxisPass&);

// Calls body(from, from_step, to, to_step) for each line of vectors along the axis.
template <class Body>
FCL_INLINE void for_each_line(const AxisPass pass, Index from_size, Index to_size,
                              const Body& body) {
  const Index from_step = pass.inner * pass.from.stride, to_step = pass.inner * pass.to.stride;
  for (Index outer = 0; outer < pass.outer; ++outer) {
    const float* from = pass.from.data + outer * from_size * from_step;
    float* to = pass.to.data + outer * to_size * to_step;
    for (Index inner = 0; inner < pass.inner; ++inner) {
#pragma GCC unroll 1
      for (Index offset = 0; offset < pass.vectors * kLanes; offset += kLanes) {
        body(from + offset, from_step, to + offset, to_step);
      }
      from += pass.from.stride;
      to += pass.to.stride;
    }
  }
}

// The sum of Weights::at(i) * values[i], with no work spent on weights of 0 or multiplying by 1.
template <class Weights, int Count>
FCL_INLINE Floats weighted_sum(const Floats (&values)[Count]) {
  Floats sum = broadcast(-0.0f);  // Adding to -0.0 is exact, so the first addition disappears.
  unroll<2 * Count>([&](auto term) FCL_LAMBDA {
    constexpr int index = decltype(term){} % Count;
    constexpr float weight = static_cast<float>(Weights::at(index));
    constexpr bool is_unit = weight == 1 || weight == -1, units_turn = decltype(term){} < Count;
    if constexpr (weight != 0 && is_unit == units_turn) sum += weight * values[index];
  });
  return sum;
}

// An entry as the passes below apply it, with the second row of a pair made from the first.
inline double entry_of(const PointMatrix& matrix, Index row, Index column) {
  if (row >= 2 * matrix.pairs) return matrix.at[row][column];
  return matrix.at[row & ~1][column] * (row & column & 1 ? -1 : 1);
}

template <int Algorithm, PointMatrix Winograd::* Which>
struct MatrixPasses {
  static constexpr const PointMatrix& kMatrix = kWinograd<Algorithm>.*Which;
  static constexpr int kRows = kMatrix.rows, kColumns = kMatrix.columns, kPairs = kMatrix.pairs;

  // A row's even (Parity 0) or odd entries.
  template <int Row, int Parity>
  struct HalfRow {
    static constexpr double at(int column) {
      return column % 2 == Parity ? kMatrix.at[Row][column] : 0;
    }
  };
  template <int Row>
  struct WholeRow {
    static constexpr double at(int column) { return kMatrix.at[Row][column]; }
  };
  // A column's weights on values whose pairs have been replaced by their sum and difference.
  template <int Column>
  struct FoldedColumn {
    static constexpr double at(int row) {
      if (row >= 2 * kPairs) return kMatrix.at[row][Column];
      return row % 2 == Column % 2 ? kMatrix.at[row & ~1][Column] : 0;
    }
  };

  static void to_points(const AxisPass& pass) {
    for_each_line(pass, kColumns, kRows,
                  [](const float* from, Index from_step, float* to, Index to_step) FCL_LAMBDA {
                    Floats values[kColumns];
                    unroll<kColumns>([&](auto column) FCL_LAMBDA {
                      values[column] = load(from + column * from_step);
                    });
                    unroll<kPairs>([&](auto pair) FCL_LAMBDA {
                      constexpr int row = 2 * decltype(pair){};
                      const Floats even = weighted_sum<HalfRow<row, 0>>(values);
                      const Floats odd = weighted_sum<HalfRow<row, 1>>(values);
                      store(to + row * to_step, even + odd);
                      store(to + (row + 1) * to_step, even - odd);
                    });
                    unroll<kRows - 2 * kPairs>([&](auto single) FCL_LAMBDA {
                      constexpr int row = 2 * kPairs + decltype(single){};
                      store(to + row * to_step, weighted_sum<WholeRow<row>>(values));
                    });
                  });
  }

  static void from_points(const AxisPass& pass) {
    for_each_line(
        pass, kRows, kColumns,
        [](const float* from, Index from_step, float* to, Index to_step) FCL_LAMBDA {
          Floats values[kRows];
          unroll<kRows>([&](auto row) FCL_LAMBDA { values[row] = load(from + row * from_step); });
          unroll<kPairs>([&](auto pair) FCL_LAMBDA {
            const Floats first = values[2 * pair], second = values[2 * pair + 1];
            values[2 * pair] = first + second;
            values[2 * pair + 1] = first - second;
          });
          unroll<kColumns>([&](auto column) FCL_LAMBDA {
            store(to + column * to_step, weighted_sum<FoldedColumn<decltype(column){}>>(values));
          });
        });
  }
};

// In the direct product, an output is the sum over its points.
inline void repeat_at_points(const AxisPass& pass) {
  const Index points = pass.points;
  for_each_line(pass, 1, points,
                [points](const float* from, Index, float* to, Index to_step) FCL_LAMBDA {
                  const Floats value = load(from);
                  for (Index point = 0; point < points; ++point) store(to + point * to_step, value);
                });
}

inline void sum_over_points(const AxisPass& pass) {
  const Index points = pass.points;
  for_each_line(pass, points, 1,
                [points](const float* from, Index from_step, float* to, Index) FCL_LAMBDA {
                  Floats sum = load(from);
                  for (Index point = 1; point < points; ++point)
                    sum += load(from + point * from_step);
                  store(to, sum);
                });
}

enum class Direction { kToPoints, kFromPoints };

// One of the three matrices or its transpose, applied along every axis.
class Transform {
 public:
  template <PointMatrix Winograd::* Which, Direction Way>
  static Transform of(const Layer& layer, const Plan& plan) {
    constexpr bool forward = Way == Direction::kToPoints;
    Index sizes[kAxes], new_sizes[kAxes];
    for (int axis = 0; axis < kAxes; ++axis) {
      const AxisPlan& along = plan.axis[axis];
      const Index values = Which == &Winograd::data     ? along.points
                           : Which == &Winograd::filter ? layer.kernel[axis]
                                                        : along.outputs;
      sizes[axis] = forward ? values : along.points;
      new_sizes[axis] = forward ? along.points : values;
    }
    Transform transform;
    transform.points_ = plan.points;
    for (int axis = 0; axis < kAxes; ++axis) {
      AxisFunction function = nullptr;
      if (sizes[axis] != new_sizes[axis]) function = forward ? repeat_at_points : sum_over_points;
      unroll<kWinogradCount>([&](auto algorithm) {
        using Passes = MatrixPasses<decltype(algorithm){}, Which>;
        if (algorithm != plan.axis[axis].algorithm) return;
        function = forward ? Passes::to_points : Passes::from_points;
      });
      if (function == nullptr) continue;
      Stage stage{function, 1, 1, plan.axis[axis].points};
      for (int before = 0; before < axis; ++before) stage.outer *= new_sizes[before];
      for (int after = axis + 1; after < kAxes; ++after) stage.inner *= sizes[after];
      transform.stages_[transform.stage_count_++] = stage;
    }
    return transform;
  }

  static Index scratch_floats(const Plan& plan) { return 2 * plan.points * kBlockFloats; }

  bool is_identity() const { return stage_count_ == 0; }

  // Transforms up to kBlockVectors vectors of each element.
  void operator()(Elements<const float> from, Elements<float> to, Index vectors,
                  float* scratch) const {
    if (is_identity()) return repeat_at_points({from, to, points_, 1, vectors, 1});
    for (int index = 0; index < stage_count_; ++index) {
      const Stage& stage = stages_[index];
      Elements<float> next = to;
      if (index + 1 < stage_count_) next = {scratch + index * points_ * kBlockFloats, kBlockFloats};
      stage.function({from, next, stage.outer, stage.inner, vectors, stage.points});
      from = {next.data, next.stride};
    }
  }

 private:
  struct Stage {
    AxisFunction function;
    Index outer, inner, points;
  };
  Stage stages_[kAxes];
  int stage_count_ = 0;
  Index points_ = 0;
};

}  // namespace fcl::FCL_TARGET
