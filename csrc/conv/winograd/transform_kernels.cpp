#include "conv/winograd/transforms.h"

namespace fcl::FCL_TARGET::conv {
namespace {

// Walks along one line. Left to itself, the compiler would keep an offset for each value, run out
// of registers for them, and load each value once for each use.
template <class T>
class Cursor {
 public:
  FCL_INLINE Cursor(T* first, Index step) : next_(first), step_(step) {}

  FCL_INLINE Floats read() { return load(advance()); }
  FCL_INLINE void write(Floats value) { store(advance(), value); }

 private:
  FCL_INLINE T* advance() {
    T* const here = next_;
    next_ += step_;
    asm("" : "+r"(next_));
    return here;
  }

  T* next_;
  const Index step_;
};
using Reader = Cursor<const float>;
using Writer = Cursor<float>;

// Calls body(reader, writer) for each line of vectors along the axis.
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
        body(Reader(from + offset, from_step), Writer(to + offset, to_step));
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

template <int Algorithm, PointMatrix Winograd::* Which>
struct MatrixPasses {
  static constexpr const PointMatrix& kMatrix = kWinograd<Algorithm>.*Which;
  static constexpr int kRows = kMatrix.rows, kColumns = kMatrix.columns, kPairs = kMatrix.pairs;

  // A row's even (Parity 0) or odd entries.
  template <int Row, int Parity>
  struct HalfRow {
    static constexpr double at(int column) {
      return column / kMatrix.phases % 2 == Parity ? kMatrix.at[Row][column] : 0;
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
      return row % 2 == Column / kMatrix.phases % 2 ? kMatrix.at[row & ~1][Column] : 0;
    }
  };

  static void to_points(const AxisPass& pass) {
    for_each_line(pass, kColumns, kRows, [](Reader from, Writer to) FCL_LAMBDA {
      Floats values[kColumns];
      unroll<kColumns>([&](auto column) FCL_LAMBDA { values[column] = from.read(); });
      unroll<kPairs>([&](auto pair) FCL_LAMBDA {
        constexpr int row = 2 * decltype(pair){};
        const Floats even = weighted_sum<HalfRow<row, 0>>(values);
        const Floats odd = weighted_sum<HalfRow<row, 1>>(values);
        to.write(even + odd);
        to.write(even - odd);
      });
      unroll<kRows - 2 * kPairs>([&](auto single) FCL_LAMBDA {
        constexpr int row = 2 * kPairs + decltype(single){};
        to.write(weighted_sum<WholeRow<row>>(values));
      });
    });
  }

  static void from_points(const AxisPass& pass) {
    for_each_line(pass, kRows, kColumns, [](Reader from, Writer to) FCL_LAMBDA {
      Floats values[kRows];
      unroll<kRows>([&](auto row) FCL_LAMBDA { values[row] = from.read(); });
      unroll<kPairs>([&](auto pair) FCL_LAMBDA {
        const Floats first = values[2 * pair], second = values[2 * pair + 1];
        values[2 * pair] = first + second;
        values[2 * pair + 1] = first - second;
      });
      unroll<kColumns>([&](auto column) FCL_LAMBDA {
        to.write(weighted_sum<FoldedColumn<decltype(column){}>>(values));
      });
    });
  }
};

// On a direct axis, an output is the sum over its points.
void repeat_at_points(const AxisPass& pass) {
  const Index points = pass.points;
  for_each_line(pass, 1, points, [points](Reader from, Writer to) FCL_LAMBDA {
    const Floats value = from.read();
    for (Index point = 0; point < points; ++point) to.write(value);
  });
}

void sum_over_points(const AxisPass& pass) {
  const Index points = pass.points;
  for_each_line(pass, points, 1, [points](Reader from, Writer to) FCL_LAMBDA {
    Floats sum = from.read();
    for (Index point = 1; point < points; ++point) sum += from.read();
    to.write(sum);
  });
}

template <PointMatrix Winograd::* Which>
AxisFunction function_for(Index algorithm, Direction direction) {
  AxisFunction function = nullptr;
  unroll<kWinogradCount>([&](auto known) {
    using Passes = MatrixPasses<decltype(known){}, Which>;
    if (known != algorithm) return;
    function = direction == Direction::kToPoints ? Passes::to_points : Passes::from_points;
  });
  return function;
}

}  // namespace

AxisFunction axis_function(Index algorithm, Domain domain, Direction direction) {
  return domain == Domain::kPatch  ? function_for<&Winograd::data>(algorithm, direction)
         : domain == Domain::kTaps ? function_for<&Winograd::filter>(algorithm, direction)
                                   : function_for<&Winograd::output>(algorithm, direction);
}

double filter_entry(Index algorithm, Index point, Index tap) {
  const PointMatrix* matrix = nullptr;
  unroll<kWinogradCount>([&](auto known) {
    if (known == algorithm) matrix = &kWinograd<decltype(known){}>.filter;
  });
  if (matrix == nullptr) return point == tap;
  if (point >= 2 * matrix->pairs) return matrix->at[point][tap];
  return matrix->at[point & ~1][tap] * (point & (tap / matrix->phases) & 1 ? -1 : 1);
}

Transform::Transform(const Geometry& geometry, const Plan& plan, Domain domain, Direction direction)
    : points_(plan.points) {
  const bool to_points = direction == Direction::kToPoints;
  Index sizes[kAxes], new_sizes[kAxes];
  for (int axis = 0; axis < kAxes; ++axis) {
    const AxisPlan& along = plan.axis[axis];
    const Index values = domain == Domain::kPatch  ? along.points
                         : domain == Domain::kTaps ? geometry.axis[axis].kernel
                                                   : along.outputs;
    sizes[axis] = to_points ? values : along.points;
    new_sizes[axis] = to_points ? along.points : values;
  }
  for (int axis = 0; axis < kAxes; ++axis) {
    AxisFunction function = axis_function(plan.axis[axis].algorithm, domain, direction);
    if (function == nullptr && sizes[axis] == new_sizes[axis]) continue;
    if (function == nullptr) function = to_points ? repeat_at_points : sum_over_points;
    Stage stage{function, 1, 1, plan.axis[axis].points};
    for (int before = 0; before < axis; ++before) stage.outer *= new_sizes[before];
    for (int after = axis + 1; after < kAxes; ++after) stage.inner *= sizes[after];
    stages_[stage_count_++] = stage;
  }
}

void Transform::operator()(Elements<const float> from, Elements<float> to, Index vectors,
                           float* scratch) const {
  if (stage_count_ == 0) return repeat_at_points({from, to, points_, 1, vectors, 1});  // A copy.
  for (int index = 0; index < stage_count_; ++index) {
    const Stage& stage = stages_[index];
    Elements<float> next = to;
    if (index + 1 < stage_count_) next = {scratch + index * points_ * kPanelFloats, kPanelFloats};
    stage.function({from, next, stage.outer, stage.inner, vectors, stage.points});
    from = {next.data, next.stride};
  }
}

}  // namespace fcl::FCL_TARGET::conv
