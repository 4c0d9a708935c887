// Binds the plain convolution, and the planner's controls. Arguments are ops/conv/problem.py's.
#include <pybind11/stl.h>

#include <array>

#include "bindings/convolutions.h"
#include "conv/cost.h"
#include "conv/winograd/matrices.h"
#include "runtime/targets.h"
#include "target_list.h"

namespace py = pybind11;
using namespace pybind11::literals;

namespace fcl {

#define FCL_DECLARE(target)                 \
  namespace target::conv {                  \
  extern const fcl::conv::Kernels kKernels; \
  }
FCL_FOR_EACH_TARGET(FCL_DECLARE)
#undef FCL_DECLARE

namespace conv {
namespace {

const Kernels& active_kernels() {
#define FCL_ADDRESS(target) &target::conv::kKernels,
  static const Kernels* const kernels[] = {FCL_FOR_EACH_TARGET(FCL_ADDRESS)};
#undef FCL_ADDRESS
  return *kernels[active_target()];
}

Shape shape_of(const Geometry& geometry, Index batch, Index in_channels, Index out_channels) {
  // Expanded tensors can claim any size, and the kernels' own sizes are within this product.
  checked_product({batch, std::max(geometry.input_pixels, geometry.output_pixels), geometry.taps,
                   in_channels + out_channels, 1 << 16});
  return {geometry,
          {at_least(1, in_channels, "in_channels"), 0},
          at_least(1, out_channels, "out_channels"),
          1,
          false};
}

// Reads a call's tensors, which must all fit its operands.
class Call {
 public:
  Call(const GeometryOptions& options, py::handle operands)
      : Call(options, FCL_ATTR(operands, "input"), FCL_ATTR(operands, "weight"),
             FCL_ATTR(operands, "bias")) {}

  template <class T>
  View<T, 3> like_output(py::handle tensor, const char* name) {
    return tensors.view<T>(tensor, name,
                           {input_.size[0], weight.size[0], cropping.geometry().output_pixels});
  }

  View<float, 3> like_input(py::handle tensor, const char* name) {
    return tensors.optional_view<float>(tensor, name, input_.size);
  }

  Convolution convolution(Workspace& workspace) const {
    const Shape shape = shape_of(cropping.geometry(), at_least(1, input_.size[0], "batch"),
                                 input_.size[1], weight.size[0]);
    return {{shape, {}, {cropping.crop(weight, workspace), {}}}, input_.size[0], input_, bias_};
  }

  py::object report(const Outcome& outcome, bool is_wanted) const {
    if (!is_wanted && outcome.report.cycles <= kSlowdownToReport * outcome.report.ideal_cycles)
      return py::none();
    return py::dict("batching"_a = describe(outcome.batching),
                    "main"_a = describe(outcome.report, cropping.geometry()));
  }

  Tensors tensors;
  const Cropping cropping;
  const View<const float, 3> weight;

 private:
  Call(const GeometryOptions& options, py::object input, py::object weights, py::object bias)
      : cropping(make_geometry(options, false,
                               trailing_sizes(fcl::describe(input, "input"), 2, "map"),
                               trailing_sizes(fcl::describe(weights, "weight"), 2, "kernel_size"))),
        weight(tensors.view<const float>(weights, "weight", {kAnySize, kAnySize, kAnySize})),
        input_(tensors.view<const float>(input, "input", {kAnySize, weight.size[1], kAnySize})),
        bias_(tensors.optional_view<const float>(bias, "bias", {weight.size[0]})) {}

  const View<const float, 3> input_;
  const View<const float, 1> bias_;
};

py::object forward(const GeometryOptions& options, py::handle operands, py::handle output_tensor,
                   KeptWeights* kept, Index threads, bool reports) {
  Call call(options, operands);
  const auto output = call.like_output<float>(output_tensor, "output");
  CallResources resources(threads, kept);
  const Convolution convolution = call.convolution(resources.workspace);
  Outcome outcome;
  {
    const py::gil_scoped_release unlocked;
    outcome = active_kernels().forward(convolution, output, resources);
  }
  return call.report(outcome, reports);
}

py::object backward(const GeometryOptions& options, py::handle operands, py::handle incoming,
                    py::handle gradients, KeptWeights* kept, Index threads, bool reports) {
  Call call(options, operands);
  const auto grad_output = call.like_output<const float>(incoming, "grad_output");
  const auto grad_input = call.like_input(FCL_ATTR(gradients, "input"), "grad_input");
  const auto grad_weight =
      open_weight_gradient(call.tensors, FCL_ATTR(gradients, "weight"), "grad_weight", call.weight);
  const auto grad_bias = call.tensors.optional_view<float>(FCL_ATTR(gradients, "bias"), "grad_bias",
                                                           {call.weight.size[0]});
  CallResources resources(threads, kept);
  const Convolution convolution = call.convolution(resources.workspace);
  Outcome outcome;
  {
    const py::gil_scoped_release unlocked;
    const auto cropped = call.cropping.allocate_gradient(grad_weight, resources.workspace);
    outcome = active_kernels().backward(convolution, grad_output, {grad_input, cropped, grad_bias},
                                        resources);
    call.cropping.expand(cropped, grad_weight);
  }
  return call.report(outcome, reports);
}

// The cost model's cycles for one pass.
double estimate(const GeometryOptions& options, const PerAxis& input_shape,
                const PerAxis& weight_shape, Index threads, bool is_backward) {
  if (input_shape.size() < 3 || weight_shape.size() < 3)
    refuse("input_shape", "3 axes or more", "fewer");
  const Cropping cropping(make_geometry(options, false,
                                        {input_shape.data() + 2, int(input_shape.size()) - 2},
                                        {weight_shape.data() + 2, int(weight_shape.size()) - 2}));
  const Index batch = at_least(1, input_shape[0], "batch");
  const Shape shape = shape_of(cropping.geometry(), batch, weight_shape[1], weight_shape[0]);
  return choose_schedule(shape, {active_kernels().lanes, at_least(1, threads, "threads"), batch,
                                 false, is_backward, is_backward, is_backward, kMaxGrowth})
      .cycles;
}

void override_plans(std::array<std::uint8_t, kAxes> tile, std::optional<bool> keep_weights,
                    std::uint8_t mc, std::uint8_t kc_blocks, std::uint16_t history_rows,
                    std::optional<bool> pixels_in_lanes, std::optional<bool> shards,
                    std::uint8_t group, std::uint8_t span) {
  const auto choice = [](std::optional<bool> value) { return value ? 1 + *value : 0; };
  if (tile[2] && !pixels_in_lanes) pixels_in_lanes = false;
  set_overrides({{tile[0], tile[1], tile[2]},
                 choice(keep_weights),
                 mc,
                 kc_blocks,
                 history_rows,
                 choice(pixels_in_lanes),
                 choice(shards),
                 group,
                 span});
}

void bind_planner(py::module_ module) {
  py::list sizes;
  for (const auto [outputs, taps, stride] : kWinogradSizes)
    sizes.append(py::make_tuple(outputs, taps, stride));
  module.attr("winograd_sizes") = sizes;
  module.def("estimate", estimate, "options"_a, "input_shape"_a, "weight_shape"_a, "threads"_a,
             "backward"_a);
  module.def("lanes", [] { return active_kernels().lanes; });
  module.def("override_plans", override_plans, "tile"_a = std::array<std::uint8_t, kAxes>{},
             "keep_weights"_a = py::none(), "mc"_a = 0, "kc_blocks"_a = 0, "history_rows"_a = 0,
             "pixels_in_lanes"_a = py::none(), "shards"_a = py::none(), "group"_a = 0,
             "span"_a = 0);
  module.def("costs", [] {
    py::dict values;
#define FCL_READ(name, value) values[#name] = costs().name;
    FCL_FOR_EACH_COST(FCL_READ)
#undef FCL_READ
    return values;
  });
  module.def("set_costs", [](const py::dict& values) {
    Costs fitted;
#define FCL_WRITE(name, value) fitted.name = values[#name].cast<double>();
    FCL_FOR_EACH_COST(FCL_WRITE)
#undef FCL_WRITE
    set_costs(fitted);
  });
}

}  // namespace
}  // namespace conv

void bind_conv(py::module_ module) {
  py::class_<conv::GeometryOptions>(module, "Options").def(py::init<py::handle>());
  py::class_<conv::KeptWeights>(module, "KeptWeights").def(py::init<>());
  module.attr("slowdown_to_report") = conv::kSlowdownToReport;
  module.def("forward", conv::forward);
  module.def("backward", conv::backward);
  conv::bind_planner(module);
}

}  // namespace fcl
