// What the bindings of the plain convolution and of the recurrent layers share.
#pragma once

#include <optional>
#include <vector>

#include "bindings/tensors.h"
#include "conv/cropping.h"
#include "conv/op.h"

namespace fcl::conv {

using PerAxis = std::vector<Index>;

// The fields of those names in an op's options. They are empty for a convolution that keeps the
// size.
struct GeometryOptions {
  explicit GeometryOptions(pybind11::handle options);

  PerAxis stride, dilation, padding_before, padding_after;
  PaddingMode padding_mode;
};

// The sizes of 1 to 3 axes.
struct AxisSizes {
  const Index* sizes;
  int axes;
};
AxisSizes trailing_sizes(const DLTensor& tensor, int first_axis, const char* name);

// With `keeps_size`, it takes only the padding mode from the options.
Geometry make_geometry(const GeometryOptions& options, bool keeps_size, AxisSizes map,
                       AxisSizes kernel);

// A contiguous gradient, shaped like its weight array.
View<float, 3> open_weight_gradient(Tensors& tensors, pybind11::handle tensor, const char* name,
                                    const View<const float, 3>& weight);

// Packed weights that Python keeps between calls.
struct KeptWeights {
  Workspace memory{true};
  WeightCache cache{memory};
};

// What a call's kernels run with. Make it after reading the tensors, which may run Python code.
class CallResources {
 public:
  CallResources(Index threads, KeptWeights* kept)
      : own_weights_(workspace),
        resources_{at_least(1, threads, "threads"), workspace, kept ? kept->cache : own_weights_,
                   kept != nullptr, interrupts_} {}

  Workspace workspace;

  operator const Resources&() const { return resources_; }

 private:
  WeightCache own_weights_;
  Interrupts interrupts_;
  const Resources resources_;
};

// A call is reported unasked if values took it this many times as long as ordinary ones would.
constexpr double kSlowdownToReport = 2;

// The fields of cpu_routes.py's classes.
pybind11::dict describe(const Batching& batching);
pybind11::dict describe(const Report& report, const Geometry& geometry);

}  // namespace fcl::conv
