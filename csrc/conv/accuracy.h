// The parts of the accuracy guard that look at whole arrays. The rest is in blocked/.
#pragma once

#include "conv/passes.h"

namespace fcl::FCL_TARGET::conv {

// A tile of this growth, such as F(3x3, 3x3), errs at most four times as much as a direct
// convolution, which the documented bounds always allow.
constexpr double kHarmlessGrowth = 10;

// Of every `step`th row.
RowNorms measure_rows(const View<const float, 3>& weight, Index step, Index threads);

// A result can be far smaller than its terms, which cancel, and then their rounding error is too
// large for it. Given the squares of its size and of that error, this gives the growth on which to
// compute it again, or zero if it can stand.
double growth_for_result(double square, double noise, double growth);

// The same for the finished gradient of a weight array.
double growth_for_gradient(const View<float, 3>& gradient, double noise, double growth);

}  // namespace fcl::FCL_TARGET::conv
