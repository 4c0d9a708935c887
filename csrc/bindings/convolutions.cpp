#include "bindings/convolutions.h"

#include <pybind11/stl.h>

namespace py = pybind11;
using namespace pybind11::literals;

namespace fcl::conv {
namespace {

// So that no product of a position with a stride or a dilation overflows.
constexpr Index kMostPerAxis = (Index{1} << 31) - 1;

Index in_range(Index least, Index value, const char* name) {
  if (value > kMostPerAxis)
    refuse(name, "at most " + std::to_string(kMostPerAxis), std::to_string(value));
  return at_least(least, value, name);
}

PaddingMode padding_mode_of(const std::string& name) {
  Index number = 0;
  for (const char* known : {"zeros", "reflect", "replicate", "circular"}) {
    if (name == known) return PaddingMode(number);
    ++number;
  }
  refuse("padding_mode", "a known one", name);
}

}  // namespace

GeometryOptions::GeometryOptions(py::handle options)
    : stride(options.attr("stride").cast<PerAxis>()),
      dilation(options.attr("dilation").cast<PerAxis>()),
      padding_before(options.attr("padding_before").cast<PerAxis>()),
      padding_after(options.attr("padding_after").cast<PerAxis>()),
      padding_mode(padding_mode_of(options.attr("padding_mode").cast<std::string>())) {}

AxisSizes trailing_sizes(const DLTensor& tensor, int first_axis, const char* name) {
  const int axes = tensor.ndim - first_axis;
  if (axes < 1 || axes > kAxes) refuse(name, "1 to 3 axes", std::to_string(axes));
  return {tensor.shape + first_axis, axes};
}

Geometry make_geometry(const GeometryOptions& options, bool keeps_size, AxisSizes map,
                       AxisSizes kernel) {
  if (kernel.axes != map.axes || map.axes > kAxes) {
    refuse("kernel_size", std::to_string(map.axes) + " axes", std::to_string(kernel.axes));
  }
  Geometry geometry{{}, options.padding_mode, 1, 1, 1};
  for (Axis& axis : geometry.axis) axis = {1, 1, 1, 1, 1, 0, 0};
  for (int index = 0; index < map.axes; ++index) {
    Axis& axis = geometry.axis[kAxes - map.axes + index];
    axis.input = in_range(1, map.sizes[index], "map");
    axis.kernel = in_range(1, kernel.sizes[index], "kernel_size");
    axis.padding = (axis.kernel - 1) / 2;
    Index after = axis.kernel / 2;
    if (!keeps_size) {
      axis.stride = in_range(1, options.stride.at(index), "stride");
      axis.dilation = in_range(1, options.dilation.at(index), "dilation");
      axis.padding = in_range(0, options.padding_before.at(index), "padding");
      after = in_range(0, options.padding_after.at(index), "padding");
    }
    const Index spare = axis.padding + axis.input + after - (axis.kernel - 1) * axis.dilation - 1;
    if (spare < 0) refuse("map", "one as large as the kernel", "a smaller one");
    axis.output = in_range(1, spare / axis.stride + 1, "map");
    const PaddingMode mode = options.padding_mode;
    if ((mode == PaddingMode::kReflect || mode == PaddingMode::kCircular) &&
        std::max(axis.padding, after) + (mode == PaddingMode::kReflect) > axis.input) {
      refuse("padding_mode", "a map larger than its padding", "a smaller one");
    }
    geometry.input_pixels = checked_product({geometry.input_pixels, axis.input});
    geometry.output_pixels = checked_product({geometry.output_pixels, axis.output});
    geometry.taps = checked_product({geometry.taps, axis.kernel});
  }
  return geometry;
}

View<float, 3> open_weight_gradient(Tensors& tensors, py::handle tensor, const char* name,
                                    const View<const float, 3>& weight) {
  View<float, 3> gradient = tensors.optional_view<float>(tensor, name, weight.size);
  const Index strides[] = {weight.size[1] * weight.size[2], weight.size[2], 1};
  for (int axis = 0; gradient.data && axis < 3; ++axis) {
    if (gradient.size[axis] > 1 && gradient.stride[axis] != strides[axis])
      refuse(name, "a contiguous tensor", "another");
    gradient.stride[axis] = strides[axis];
  }
  return gradient;
}

py::dict describe(const Batching& batching) {
  return py::dict("pixels_in_lanes"_a = bool(batching.layout.pixels_in_lanes),
                  "slot_samples"_a = batching.layout.slot_samples, "shards"_a = batching.shards,
                  "group"_a = batching.group);
}

py::dict describe(const Report& report, const Geometry& geometry) {
  const Plan& plan = report.plan;
  py::list tile, kernel, fallbacks, limits;
  for (int axis = 0; axis < kAxes; ++axis) {
    tile.append(plan.axis[axis].outputs);
    kernel.append(geometry.axis[axis].kernel);
  }
  for (int cause = 0; cause < kCauses; ++cause) {
    fallbacks.append(report.fallbacks[cause]);
    limits.append(report.limits[cause]);
  }
  return py::dict("tile"_a = py::tuple(tile), "kernel"_a = py::tuple(kernel),
                  "threads"_a = plan.threads, "keeps_weights"_a = bool(plan.keep_weights),
                  "tiles"_a = report.tiles, "fallbacks"_a = py::tuple(fallbacks),
                  "limits"_a = py::tuple(limits), "is_redone"_a = report.is_redone,
                  "cycles"_a = report.cycles, "ideal_cycles"_a = report.ideal_cycles);
}

}  // namespace fcl::conv
