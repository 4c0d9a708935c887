// The parts of the accuracy guard that look at whole arrays. The rest is in blocked/.
#pragma once

#include "conv/passes.h"

namespace fcl::FCL_TARGET::conv {

// A growth whose error is at most 2.5 times a direct convolution's, where the documented bounds
// allow four times: F(4x4, 3x3), or F(3x3, 3x3) with few channels, whose short sums are more
// accurate.
constexpr double harmless_growth(Index channels) { return channels < 64 ? 3.5 : 7.5; }

// Of every `step`th row.
RowNorms measure_rows(const View<const float, 3>& weight, Index step, Index threads);

// A result can be far smaller than its terms, which cancel, and then their rounding error is too
// large for it. Given the squares of its size and of that error, this gives the growth on which to
// compute it again, or zero if it can stand.
double growth_for_result(double square, double noise, double growth);

// The same for the finished gradient of a weight array.
double growth_for_gradient(const View<float, 3>& gradient, double noise, double growth);

}  // namespace fcl::FCL_TARGET::conv
