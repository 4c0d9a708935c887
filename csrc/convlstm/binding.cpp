// Binds the ConvLSTM kernels. Arrays come as tuples in the order of problem.py's fields, with their
// map or kernel axes flattened.
#include "convlstm/binding.h"

#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <vector>

#include "common/runtime.h"
#include "common/workspace.h"
#include "convlstm/winograd.h"

namespace py = pybind11;

namespace fcl {

#define FCL_DECLARE(target)                      \
  namespace target {                             \
  extern const ConvLstmKernels convlstm_kernels; \
  }
FCL_FOR_EACH_TARGET(FCL_DECLARE)
#undef FCL_DECLARE

const ConvLstmKernels& active_convlstm_kernels() {
#define FCL_ADDRESS(target) &target::convlstm_kernels,
  static const ConvLstmKernels* const kernels[] = {FCL_FOR_EACH_TARGET(FCL_ADDRESS)};
#undef FCL_ADDRESS
  return *kernels[active_target()];
}

namespace {

// Steps, batch, map, kernel, activation, gate activation, gate order, padding mode, reverse,
// frugal.
using Description = std::tuple<Index, Index, std::vector<Index>, std::vector<Index>, int, int,
                               std::string, int, bool, bool>;

Index product(std::initializer_list<Index> sizes) {
  Index total = 1;
  for (const Index size : sizes) {
    if (__builtin_mul_overflow(total, size, &total)) throw std::bad_alloc();
  }
  return total;
}

Index fill_axes(const std::vector<Index>& sizes, Index (&axes)[kAxes], const char* name) {
  const Index missing = kAxes - static_cast<Index>(sizes.size());
  if (missing < 0) throw py::value_error(std::string(name) + ": expected at most 3 axes");
  for (int axis = 0; axis < kAxes; ++axis) {
    axes[axis] = axis < missing ? 1 : at_least_one(sizes[axis - missing], name);
  }
  return product({axes[0], axes[1], axes[2]});
}

void check_padding(const Layer& layer) {
  const PaddingMode mode = layer.padding_mode;
  if (mode == PaddingMode::kZeros || mode == PaddingMode::kReplicate) return;
  for (int axis = 0; axis < kAxes; ++axis) {
    if (layer.kernel[axis] / 2 + (mode == PaddingMode::kReflect) > layer.map[axis]) {
      throw py::value_error("padding_mode: expected a map larger than its padding");
    }
  }
}

template <class T>
View<T, 3> state_view(const Layer& layer, py::handle array, const char* name) {
  return optional_view<T>(array, name, {layer.batch, layer.hidden_channels, layer.pixels});
}

template <class T>
View<T, 4> sequence_view(const Layer& layer, py::handle array, const char* name, Index channels) {
  return optional_view<T>(array, name, {layer.steps, layer.batch, channels, layer.pixels});
}

Layer read_layer(const Description& description, const py::tuple& operands) {
  const auto& [steps, batch, map, kernel, activation, gate_activation, order, padding_mode, reverse,
               frugal] = description;
  Layer layer{};
  layer.steps = at_least_one(steps, "steps");
  layer.batch = at_least_one(batch, "batch");
  layer.pixels = fill_axes(map, layer.map, "map");
  layer.taps = fill_axes(kernel, layer.kernel, "kernel_size");
  layer.gates = gate_options(activation, gate_activation, order);
  layer.padding_mode = PaddingMode(padding_mode);
  layer.reverse = reverse;
  layer.frugal = frugal;
  check_padding(layer);

  const Index channels = at_least_one(
      view<const float>(operands[2], "weight_hh", {kAnySize, kAnySize, kAnySize}).size[1],
      "hidden_channels");
  layer.hidden_channels = channels;
  layer.weight_hh =
      view<const float>(operands[2], "weight_hh", {kGates * channels, channels, layer.taps});
  layer.weight_ih = optional_view<const float>(operands[1], "weight_ih",
                                               {kGates * channels, kAnySize, layer.taps});
  if (layer.weight_ih.data) {
    layer.in_channels = at_least_one(layer.weight_ih.size[1], "in_channels");
    layer.input =
        view<const float>(operands[0], "input", {steps, batch, layer.in_channels, layer.pixels});
  } else {
    layer.convolved_input =
        sequence_view<const float>(layer, operands[0], "input", kGates * channels);
  }
  layer.bias = optional_view<const float>(operands[3], "bias", {kGates * channels});
  layer.peephole =
      optional_view<const float>(operands[4], "peephole", {kPeepholes * channels, layer.pixels});
  layer.h_0 = state_view<const float>(layer, operands[5], "h_0");
  layer.c_0 = state_view<const float>(layer, operands[6], "c_0");
  layer.mask = optional_view<const std::uint8_t>(operands[7], "mask", {steps, batch});
  // Expanded arrays can claim any size, and the kernels' own sizes are within this product.
  product({batch, layer.pixels, layer.taps, kGates * channels + layer.in_channels, 1 << 16});
  return layer;
}

template <class T>
View<T, 1> saved_view(const Layer& layer, py::handle array) {
  const Index values =
      product({layer.steps, layer.batch, layer.hidden_channels, layer.pixels, kSavedValues});
  return dense(optional_view<T>(array, "saved", {values + kSavedNotes}), "saved");
}

// The fresh arrays that we fill are dense, though perhaps with their axes in another order.
template <int Rank>
View<float, Rank> on_huge_pages(const View<float, Rank>& array) {
  Index bytes = sizeof(float);
  for (const Index size : array.size) bytes *= size;
  Index extent = 1;
  for (int axis = 0; axis < Rank; ++axis) extent += (array.size[axis] - 1) * array.stride[axis];
  if (extent * Index{sizeof(float)} == bytes) advise_huge_pages(array.data, bytes);
  return array;
}

// For tests and tuning.
py::object describe(const Outcome& outcome) {
  if (outcome.exposure == kRanNarrow) return py::none();
  const Plan& plan = outcome.schedule.steps;
  return py::make_tuple(
      py::make_tuple(plan.axis[0].outputs, plan.axis[1].outputs, plan.axis[2].outputs),
      plan.keep_weights, plan.block_rows, plan.chunk, plan.threads, outcome.schedule.span);
}

py::object forward(const Description& description, const py::tuple& operands,
                   const py::tuple& outputs, py::handle saved_array, Index threads) {
  const ConvLstmKernels& kernels = active_convlstm_kernels();
  const Layer layer = read_layer(description, operands);
  const auto saved = on_huge_pages(saved_view<float>(layer, saved_array));
  const Results results{
      on_huge_pages(sequence_view<float>(layer, outputs[0], "output", layer.hidden_channels)),
      on_huge_pages(state_view<float>(layer, outputs[1], "h_n")),
      on_huge_pages(state_view<float>(layer, outputs[2], "c_n")), saved.data};
  at_least_one(threads, "threads");
  Outcome outcome;
  {
    const py::gil_scoped_release unlocked;
    outcome = kernels.forward(layer, results, threads);
  }
  if (saved.data) {
    float* const notes = saved.data + saved.size[0] - kSavedNotes;
    std::fill_n(notes, kSavedNotes, 0.0f);
    notes[0] = static_cast<float>(outcome.exposure);
  }
  return describe(outcome);
}

Gradients read_gradients(const Layer& layer, const py::tuple& arrays) {
  const Index channels = layer.hidden_channels, gate_channels = kGates * channels;
  const auto weight = [&](py::handle array, const char* name, Index columns) {
    return on_huge_pages(
        dense(optional_view<float>(array, name, {gate_channels, columns, layer.taps}), name));
  };
  Gradients gradients{};
  if (layer.input.data) {
    gradients.input =
        on_huge_pages(sequence_view<float>(layer, arrays[0], "grad_input", layer.in_channels));
    gradients.weight_ih = weight(arrays[1], "grad_weight_ih", layer.in_channels);
  } else {
    gradients.convolved_input =
        on_huge_pages(sequence_view<float>(layer, arrays[0], "grad_input", gate_channels));
  }
  gradients.weight_hh = weight(arrays[2], "grad_weight_hh", channels);
  gradients.bias = optional_view<float>(arrays[3], "grad_bias", {gate_channels});
  gradients.peephole = optional_view<float>(arrays[4], "grad_peephole",
                                            {layer.batch, kPeepholes * channels, layer.pixels});
  gradients.h_0 = on_huge_pages(state_view<float>(layer, arrays[5], "grad_h_0"));
  gradients.c_0 = on_huge_pages(state_view<float>(layer, arrays[6], "grad_c_0"));
  return gradients;
}

void backward(const Description& description, const py::tuple& operands, py::handle saved_array,
              const py::tuple& grad_results, const py::tuple& grad_operands, Index threads) {
  const ConvLstmKernels& kernels = active_convlstm_kernels();
  const Layer layer = read_layer(description, operands);
  const auto saved = saved_view<const float>(layer, saved_array);
  if (!saved.data) throw py::value_error("saved: expected an array, got None");
  const ResultGradients incoming{
      sequence_view<const float>(layer, grad_results[0], "grad_output", layer.hidden_channels),
      state_view<const float>(layer, grad_results[1], "grad_h_n"),
      state_view<const float>(layer, grad_results[2], "grad_c_n"), saved.data};
  const Gradients gradients = read_gradients(layer, grad_operands);
  at_least_one(threads, "threads");
  const py::gil_scoped_release unlocked;
  kernels.backward(layer, incoming, gradients, saved.data[saved.size[0] - kSavedNotes], threads);
}

}  // namespace

void bind_convlstm(py::module_ module) {
  module.attr("saved_values") = kSavedValues;
  module.attr("saved_notes") = kSavedNotes;
  module.def("forward", forward);
  module.def("backward", backward);
  bind_gate_kernels(module);

  py::list sizes;
  for (const auto [outputs, taps] : kWinogradSizes) sizes.append(py::make_tuple(outputs, taps));
  module.attr("winograd_sizes") = sizes;
  module.def(
      "override_plans",
      [](std::array<std::uint8_t, kAxes> tile, std::optional<bool> keep_weights,
         std::uint8_t block_rows, std::uint8_t chunk_blocks, std::uint16_t history_rows,
         std::uint8_t span, std::optional<bool> narrow) {
        override_plans({{tile[0], tile[1], tile[2]},
                        keep_weights ? 1 + *keep_weights : 0,
                        block_rows,
                        chunk_blocks,
                        history_rows,
                        span,
                        narrow ? 1 + *narrow : tile[2] != 0});
      },
      py::arg("tile") = std::array<std::uint8_t, kAxes>{}, py::arg("keep_weights") = py::none(),
      py::arg("block_rows") = 0, py::arg("chunk_blocks") = 0, py::arg("history_rows") = 0,
      py::arg("span") = 0, py::arg("narrow") = py::none());
}

}  // namespace fcl
