// Weight gradients that threads sum on their own, and that are added up at the end.
#pragma once

#include "conv/passes.h"

namespace fcl::FCL_TARGET::conv {

inline Index row_floats(const View<float, 3>& weight) { return weight.size[1] * weight.size[2]; }

// Unset arrays like those that are present.
inline WeightGradients allocate_like(Workspace& workspace, WeightGradients gradients) {
  for (View<float, 3>& weight : gradients.weight) {
    if (weight.data) weight.data = allocate<float>(workspace, weight.size[0] * row_floats(weight));
  }
  return gradients;
}

// Adds some rows of `count` partial sums to the total. get(i) gives their data, or null for none.
template <class Get>
void add_rows(const View<float, 3>& total, Range rows, Index count, Index threads, const Get& get) {
  constexpr Index kItemFloats = 8192;  // The total's share stays in L1.
  const Index begin = rows.begin * row_floats(total), end = rows.end * row_floats(total);
  if (count == 0 || total.data == nullptr) return;
  parallel_for(ceil_div(end - begin, kItemFloats), threads, [&](Index item, Index) {
    const Index first = begin + item * kItemFloats, last = min(first + kItemFloats, end);
    for (Index index = 0; index < count; ++index) {
      const float* const partial = get(index);
      for (Index entry = first; partial && entry < last; ++entry)
        total.data[entry] += partial[entry];
    }
  });
}

}  // namespace fcl::FCL_TARGET::conv
