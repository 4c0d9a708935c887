// Binds the ConvLSTM kernels. Tensors come as tuples in the order of problem.py's fields.
#include "rnn/binding.h"

#include <pybind11/stl.h>

#include <algorithm>
#include <array>

#include "rnn/winograd.h"
#include "runtime/targets.h"
#include "runtime/workspace.h"
#include "target_list.h"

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

// Steps, activation, gate activation, gate order, padding mode, reverse, frugal.
using Description = std::tuple<Index, int, int, std::string, int, bool, bool>;

Index product(std::initializer_list<Index> sizes) {
  Index total = 1;
  for (const Index size : sizes) {
    if (__builtin_mul_overflow(total, size, &total)) throw std::bad_alloc();
  }
  return total;
}

// Takes the sizes of the tensor's axes from `first_axis` on, and returns their product.
Index fill_axes(const DLTensor& tensor, int first_axis, Index (&axes)[kAxes], const char* name) {
  const int missing = kAxes - (tensor.ndim - first_axis);
  if (missing < 0 || missing >= kAxes) refuse(name, "1 to 3 axes", std::to_string(kAxes - missing));
  for (int axis = 0; axis < kAxes; ++axis) {
    axes[axis] = axis < missing ? 1 : at_least_one(tensor.shape[first_axis + axis - missing], name);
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

// Views a call's tensors, which must all fit its operands.
class Call {
 public:
  Call(const Description& description, const py::tuple& operands) {
    const auto& [steps, activation, gate_activation, order, padding_mode, reverse, frugal] =
        description;
    layer.steps = at_least_one(steps, "steps");
    layer.gates = gate_options(activation, gate_activation, order);
    layer.padding_mode = PaddingMode(padding_mode);
    layer.reverse = reverse;
    layer.frugal = frugal;
    read_sizes(operands);
    read_operands(operands);
    check_padding(layer);
    // Expanded tensors can claim any size, and the kernels' own sizes are within this product.
    product({layer.batch, layer.pixels, layer.taps, gate_channels() + layer.in_channels, 1 << 16});
  }

  Layer layer{};

  template <class T>
  View<T, 1> saved(py::handle tensor) {
    const Index values =
        product({layer.steps, layer.batch, layer.hidden_channels, layer.pixels, kSavedValues});
    return dense(tensors_.optional_view<T>(tensor, "saved", {values + kSavedNotes}), "saved");
  }

  Results results(const py::tuple& tensors, float* saved) {
    return {on_huge_pages(sequence<float>(tensors[0], "output", layer.hidden_channels)),
            on_huge_pages(state<float>(tensors[1], "h_n")),
            on_huge_pages(state<float>(tensors[2], "c_n")), saved};
  }

  ResultGradients incoming(const py::tuple& tensors, const float* saved) {
    return {sequence<const float>(tensors[0], "grad_output", layer.hidden_channels),
            state<const float>(tensors[1], "grad_h_n"), state<const float>(tensors[2], "grad_c_n"),
            saved};
  }

  Gradients gradients(const py::tuple& tensors) {
    const auto dense_weight = [&](py::handle tensor, const char* name, Index columns) {
      return on_huge_pages(dense(weight<float>(tensor, name, columns), name));
    };
    Gradients result{};
    if (layer.input.data) {
      result.input = on_huge_pages(sequence<float>(tensors[0], "grad_input", layer.in_channels));
      result.weight_ih = dense_weight(tensors[1], "grad_weight_ih", layer.in_channels);
    } else {
      result.convolved_input =
          on_huge_pages(sequence<float>(tensors[0], "grad_input", gate_channels()));
    }
    result.weight_hh = dense_weight(tensors[2], "grad_weight_hh", layer.hidden_channels);
    result.bias = tensors_.optional_view<float>(tensors[3], "grad_bias", {gate_channels()});
    result.peephole = tensors_.optional_view<float>(
        tensors[4], "grad_peephole",
        {layer.batch, kPeepholes * layer.hidden_channels, layer.pixels});
    result.h_0 = on_huge_pages(state<float>(tensors[5], "grad_h_0"));
    result.c_0 = on_huge_pages(state<float>(tensors[6], "grad_c_0"));
    return result;
  }

 private:
  enum Operand { kInput, kWeightIh, kWeightHh, kBias, kPeephole, kH0, kC0, kMask };

  Index gate_channels() const { return product({kGates, layer.hidden_channels}); }

  template <class T>
  View<T, 3> state(py::handle tensor, const char* name) {
    return tensors_.optional_view<T>(tensor, name,
                                     {layer.batch, layer.hidden_channels, layer.pixels});
  }
  template <class T>
  View<T, 4> sequence(py::handle tensor, const char* name, Index channels) {
    return tensors_.optional_view<T>(tensor, name,
                                     {layer.steps, layer.batch, channels, layer.pixels});
  }
  template <class T>
  View<T, 3> weight(py::handle tensor, const char* name, Index columns) {
    return tensors_.optional_view<T>(tensor, name, {gate_channels(), columns, layer.taps});
  }

  void read_sizes(const py::tuple& operands) {
    const DLTensor weight_hh = describe(operands[kWeightHh], "weight_hh");
    layer.taps = fill_axes(weight_hh, 2, layer.kernel, "kernel_size");
    layer.hidden_channels = at_least_one(weight_hh.shape[1], "hidden_channels");
    const bool has_input = !operands[kInput].is_none();
    const DLTensor maps = describe(operands[has_input                 ? kInput
                                            : operands[kH0].is_none() ? kC0
                                                                      : kH0],
                                   "input");
    layer.pixels = fill_axes(maps, 2 + has_input, layer.map, "map");
    layer.batch = at_least_one(maps.shape[has_input], "batch");
  }

  void read_operands(const py::tuple& operands) {
    layer.weight_hh = weight<const float>(operands[kWeightHh], "weight_hh", layer.hidden_channels);
    layer.weight_ih = weight<const float>(operands[kWeightIh], "weight_ih", kAnySize);
    if (layer.weight_ih.data) {
      layer.in_channels = at_least_one(layer.weight_ih.size[1], "in_channels");
      layer.input = sequence<const float>(operands[kInput], "input", layer.in_channels);
      if (!layer.input.data) refuse("input", "a tensor", "None");
    } else {
      layer.convolved_input = sequence<const float>(operands[kInput], "input", gate_channels());
    }
    layer.bias = tensors_.optional_view<const float>(operands[kBias], "bias", {gate_channels()});
    layer.h_0 = state<const float>(operands[kH0], "h_0");
    layer.c_0 = state<const float>(operands[kC0], "c_0");
    layer.mask = tensors_.optional_view<const std::uint8_t>(operands[kMask], "mask",
                                                            {layer.steps, layer.batch});

    const py::handle peephole = operands[kPeephole];
    const bool per_channel = !peephole.is_none() && describe(peephole, "peephole").ndim == 1;
    layer.peephole = tensors_.optional_view<const float>(
        peephole, "peephole", {kPeepholes * layer.hidden_channels, per_channel ? 1 : layer.pixels});
    if (per_channel) layer.peephole.stride[1] = 0;
  }

  Tensors tensors_;
};

// For tests and tuning.
py::object summarise(const Outcome& outcome) {
  if (outcome.exposure == kRanNarrow) return py::none();
  const Plan& plan = outcome.schedule.steps;
  return py::make_tuple(
      py::make_tuple(plan.axis[0].outputs, plan.axis[1].outputs, plan.axis[2].outputs),
      plan.keep_weights, plan.block_rows, plan.chunk, plan.threads, outcome.schedule.span);
}

py::object forward(const Description& description, const py::tuple& operands,
                   const py::tuple& outputs, py::handle saved_tensor, Index threads) {
  Call call(description, operands);
  const auto saved = on_huge_pages(call.saved<float>(saved_tensor));
  const Results results = call.results(outputs, saved.data);
  at_least_one(threads, "threads");
  Outcome outcome;
  {
    const py::gil_scoped_release unlocked;
    outcome = active_convlstm_kernels().forward(call.layer, results, threads);
  }
  if (saved.data) {
    float* const notes = saved.data + saved.size[0] - kSavedNotes;
    std::fill_n(notes, kSavedNotes, 0.0f);
    notes[0] = static_cast<float>(outcome.exposure);
  }
  return summarise(outcome);
}

void backward(const Description& description, const py::tuple& operands, py::handle saved_tensor,
              const py::tuple& grad_results, const py::tuple& grad_operands, Index threads) {
  Call call(description, operands);
  const auto saved = call.saved<const float>(saved_tensor);
  if (!saved.data) refuse("saved", "a tensor", "None");
  const ResultGradients incoming = call.incoming(grad_results, saved.data);
  const Gradients gradients = call.gradients(grad_operands);
  at_least_one(threads, "threads");
  const py::gil_scoped_release unlocked;
  active_convlstm_kernels().backward(call.layer, incoming, gradients,
                                     saved.data[saved.size[0] - kSavedNotes], threads);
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
