// The Winograd algorithms F(outputs, taps) for one axis, derived at compile time. See Lavin and
// Gray, "Fast Algorithms for Convolutional Neural Networks" (2016).
//
// With d a patch of outputs + taps - 1 values and g the taps, the convolution is
//   output^T ((filter g) * (data d)),
// which takes one multiplication for each interpolation point.
//
// With a stride, the patch and the taps fall into *phases*: the even and the odd ones. Each phase
// is a convolution without a stride, and the output is their sum (the polyphase decomposition).
#pragma once

#include <initializer_list>

namespace fcl::conv {

constexpr int kMaxPhasePoints = 10;  // More would exceed the error that float32 allows.
constexpr int kMaxPoints = 11;       // Of all phases.

struct WinogradSize {
  int outputs, taps, stride = 1;

  // As many as the patch has values.
  constexpr int points() const { return (outputs - 1) * stride + taps; }
};

constexpr WinogradSize kWinogradSizes[] = {
    {2, 3}, {3, 3},    {4, 3},    {5, 3},    {6, 3},    {7, 3},   {8, 3}, {2, 5},
    {4, 5}, {5, 5},    {6, 5},    {2, 7},    {3, 7},    {4, 7},   {4, 2}, {3, 4},
    {5, 4}, {4, 3, 2}, {2, 4, 2}, {4, 4, 2}, {2, 5, 2}, {4, 5, 2}};
constexpr int kWinogradCount = sizeof(kWinogradSizes) / sizeof(WinogradSize);

// A row for each point. The first rows come in pairs, for the points +a and -a, and the second of
// a pair is taken to be the first with each phase's odd columns negated, which halves the work of
// applying them. (Any sign that this drops from `data`, it drops from `filter` too.)
struct PointMatrix {
  int rows, columns, pairs;
  double at[kMaxPoints][kMaxPoints];
  int phases = 1;  // That its columns take turns in.
};

struct Winograd {
  PointMatrix data, filter, output;
  double error_variance;  // At the worst output, relative to the direct product's.
};

// The positive points, by the number of points. After their pairs come infinity and, for an even
// number, zero. Reciprocal points keep the matrices' entries closest to 1.
constexpr double kPositivePoints[kMaxPhasePoints + 1][4] = {{},
                                                            {},
                                                            {},
                                                            {1},
                                                            {1},
                                                            {0.4, 1.25},
                                                            {2.0 / 3, 1.5},
                                                            {0.3, 0.875, 1.75},
                                                            {0.5, 1, 2},
                                                            {0.25, 0.72, 1.1, 2},
                                                            {0.45, 0.84, 1.19, 2.2}};

constexpr Winograd derive_phase(WinogradSize size) {
  const int points = size.points(), pairs = size.taps > 1 ? (points - 1) / 2 : 0;
  const int infinity = points - 1;
  double point[kMaxPoints] = {};
  for (int pair = 0; pair < pairs; ++pair) {
    point[2 * pair] = kPositivePoints[points][pair];
    point[2 * pair + 1] = -point[2 * pair];
  }
  Winograd result{{points, points, pairs, {}},
                  {points, size.taps, pairs, {}},
                  {points, size.outputs, pairs, {}},
                  0};
  if (size.taps == 1) {
    for (int row = 0; row < points; ++row)
      result.data.at[row][row] = result.filter.at[row][0] = result.output.at[row][row] = 1;
    result.error_variance = 1;
    return result;
  }
  double variance[kMaxPoints] = {};
  for (int row = 0; row < points; ++row) {
    // The polynomial that vanishes at every other finite point, and its value at this one.
    double* polynomial = result.data.at[row];
    polynomial[0] = 1;
    double value = 1;
    for (int other = 0; other < infinity; ++other) {
      if (other == row) continue;
      for (int power = points - 1; power >= 0; --power) {
        polynomial[power] = (power ? polynomial[power - 1] : 0) - point[other] * polynomial[power];
      }
      value *= point[row] - point[other];
    }
    double data_energy = 0, filter_energy = 0, power_of_point = 1;
    for (int power = 0; power < points; ++power, power_of_point *= point[row]) {
      if (polynomial[power] * polynomial[power] < 1e-20) polynomial[power] = 0;  // Cancelled.
      data_energy += polynomial[power] * polynomial[power];
      if (power < size.taps) {
        const double entry = row == infinity ? power == size.taps - 1 : power_of_point / value;
        result.filter.at[row][power] = entry;
        filter_energy += entry * entry / size.taps;
      }
      if (power < size.outputs) {
        result.output.at[row][power] = row == infinity ? power == size.outputs - 1 : power_of_point;
      }
    }
    for (int output = 0; output < size.outputs; ++output) {
      const double weight = result.output.at[row][output];
      variance[output] += weight * weight * data_energy * filter_energy;
      if (variance[output] > result.error_variance) result.error_variance = variance[output];
    }
  }
  return result;
}

// The pairs of all phases come first, and then their other points.
constexpr Winograd derive_winograd(WinogradSize size) {
  const int points = size.points(), phases = size.stride;
  Winograd result{{points, points, 0, {}, phases},
                  {points, size.taps, 0, {}, phases},
                  {points, size.outputs, 0, {}},
                  0};
  int row = 0;
  for (const bool takes_pairs : {true, false}) {
    for (int phase = 0; phase < phases; ++phase) {
      const int taps = (size.taps - phase + phases - 1) / phases;
      const Winograd own = derive_phase({size.outputs, taps});
      for (int point = 0; point < own.data.rows; ++point) {
        if ((point < 2 * own.data.pairs) != takes_pairs) continue;
        for (int column = 0; column < own.data.rows; ++column) {
          result.data.at[row][column * phases + phase] = own.data.at[point][column];
          result.filter.at[row][column * phases + phase] = own.filter.at[point][column];
          result.output.at[row][column] = own.output.at[point][column];
        }
        ++row;
      }
      if (takes_pairs) result.error_variance += own.error_variance * taps / size.taps;
    }
    if (takes_pairs) result.data.pairs = result.filter.pairs = result.output.pairs = row / 2;
  }
  return result;
}

template <int Algorithm>
constexpr Winograd kWinograd = derive_winograd(kWinogradSizes[Algorithm]);

}  // namespace fcl::conv
