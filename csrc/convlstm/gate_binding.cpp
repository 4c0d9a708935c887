// Binds the gate kernels. A step comes as a dictionary of gate_kernels.py's fields.
#include "convlstm/binding.h"

namespace py = pybind11;

namespace fcl {
namespace {

template <class Wide>
GateStep<Wide> read_common(const py::dict& arrays, const GateOptions& options) {
  const auto cell =
      dense(view<const Wide>(arrays["cell"], "cell", {kAnySize, kAnySize, kAnySize}), "cell");
  const auto [batch, pixels, channels] = cell.size;
  const bool per_position = !arrays["peephole"].is_none() && py::len(arrays["peephole"]) > 1;
  const auto peephole = optional_view<const Wide>(
      arrays["peephole"], "peephole", {per_position ? pixels : 1, kPeepholes * channels});
  const auto mask = optional_view<const std::uint8_t>(arrays["mask"], "mask", {batch});
  return {batch,
          pixels,
          at_least_one(channels, "hidden_channels"),
          options,
          dense(peephole, "peephole").data,
          per_position ? kPeepholes * channels : 0,
          dense(mask, "mask").data,
          cell.data};
}

template <class Step, class T>
void read(Step& step, T*& field, const py::dict& arrays, const char* name, Index parts = 1) {
  const Index sizes[] = {step.batch, step.pixels, parts * step.hidden_channels};
  field = dense(optional_view<T>(arrays[name], name, sizes), name).data;
}

template <class Narrow, class Wide, GateKernels<Narrow, Wide> ConvLstmKernels::* Kernels>
void bind_for_dtype(py::module_ module) {
  module.def("forward", [](const py::dict& arrays, int activation, int gate_activation,
                           std::string_view order, Index threads) {
    ForwardGateStep<Narrow, Wide> step{};
    static_cast<GateStep<Wide>&>(step) =
        read_common<Wide>(arrays, gate_options(activation, gate_activation, order));
    step.bias =
        dense(optional_view<const Wide>(arrays["bias"], "bias", {kGates * step.hidden_channels}),
              "bias")
            .data;
    read(step, step.from_input, arrays, "from_input", kGates);
    read(step, step.from_hidden, arrays, "from_hidden", kGates);
    read(step, step.hidden, arrays, "hidden");
    read(step, step.new_hidden, arrays, "new_hidden");
    read(step, step.new_cell, arrays, "new_cell");
    read(step, step.gates, arrays, "gates", kGates);
    const py::gil_scoped_release unlocked;
    (active_convlstm_kernels().*Kernels).forward(step, threads);
  });
  module.def("backward", [](const py::dict& arrays, int activation, int gate_activation,
                            std::string_view order, Index threads) {
    BackwardGateStep<Narrow, Wide> step{};
    static_cast<GateStep<Wide>&>(step) =
        read_common<Wide>(arrays, gate_options(activation, gate_activation, order));
    read(step, step.gates, arrays, "gates", kGates);
    read(step, step.new_cell, arrays, "new_cell");
    read(step, step.from_later, arrays, "from_later");
    read(step, step.grad_output, arrays, "grad_output");
    read(step, step.grad_new_hidden, arrays, "grad_new_hidden");
    read(step, step.grad_new_cell, arrays, "grad_new_cell");
    read(step, step.grad_gates, arrays, "grad_gates", kGates);
    read(step, step.grad_hidden, arrays, "grad_hidden");
    read(step, step.grad_cell, arrays, "grad_cell");
    read(step, step.grad_peephole, arrays, "grad_peephole", kPeepholes);
    const py::gil_scoped_release unlocked;
    (active_convlstm_kernels().*Kernels).backward(step, threads);
  });
}

}  // namespace

void bind_gate_kernels(py::module_ module) {
  bind_for_dtype<double, double, &ConvLstmKernels::float64_gates>(
      module.def_submodule("float64_gates"));
  bind_for_dtype<BFloat16, float, &ConvLstmKernels::bfloat16_gates>(
      module.def_submodule("bfloat16_gates"));
}

}  // namespace fcl
