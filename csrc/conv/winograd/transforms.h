// Moves patches, taps and outputs to and from the Winograd points, one axis at a time.
#pragma once

#include "conv/gemm.h"
#include "conv/winograd/matrices.h"

namespace fcl::FCL_TARGET::conv {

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

// Each has its matrix in `Winograd`, which leads to the points. Its transpose leads back.
enum class Domain { kPatch, kTaps, kOutputs };
enum class Direction { kToPoints, kFromPoints };

// Null for kDirect.
AxisFunction axis_function(Index algorithm, Domain domain, Direction direction);

// The weight of a tap at a point.
double filter_entry(Index algorithm, Index point, Index tap);

// One matrix, applied along every axis.
class Transform {
 public:
  Transform(const Geometry& geometry, const Plan& plan, Domain domain, Direction direction);

  static Index scratch_floats(const Plan& plan) { return 2 * plan.points * kPanelFloats; }

  // Transforms up to one panel of each element.
  void operator()(Elements<const float> from, Elements<float> to, Index vectors,
                  float* scratch) const;

 private:
  struct Stage {
    AxisFunction function;
    Index outer, inner, points;
  };
  Stage stages_[kAxes];
  int stage_count_ = 0;
  Index points_;
};

}  // namespace fcl::FCL_TARGET::conv
