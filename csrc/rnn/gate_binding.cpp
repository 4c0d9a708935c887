// Binds the gate kernels. A step comes as a dictionary of gate_kernels.py's fields.
#include "rnn/binding.h"

namespace py = pybind11;

namespace fcl {
namespace {

template <class Wide>
GateStep<Wide> read_common(Tensors& tensors, const py::dict& fields, const GateOptions& options) {
  const auto cell = dense(
      tensors.view<const Wide>(fields["cell"], "cell", {kAnySize, kAnySize, kAnySize}), "cell");
  const auto [batch, pixels, channels] = cell.size;
  const bool per_position = !fields["peephole"].is_none() && py::len(fields["peephole"]) > 1;
  const auto peephole = tensors.optional_view<const Wide>(
      fields["peephole"], "peephole", {per_position ? pixels : 1, kPeepholes * channels});
  const auto mask = tensors.optional_view<const std::uint8_t>(fields["mask"], "mask", {batch});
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
void read(Tensors& tensors, Step& step, T*& field, const py::dict& fields, const char* name,
          Index parts = 1) {
  const Index sizes[] = {step.batch, step.pixels, parts * step.hidden_channels};
  field = dense(tensors.optional_view<T>(fields[name], name, sizes), name).data;
}

template <class Narrow, class Wide, GateKernels<Narrow, Wide> ConvLstmKernels::* Kernels>
void bind_for_dtype(py::module_ module) {
  module.def("forward", [](const py::dict& fields, int activation, int gate_activation,
                           std::string_view order, Index threads) {
    Tensors tensors;
    ForwardGateStep<Narrow, Wide> step{};
    static_cast<GateStep<Wide>&>(step) =
        read_common<Wide>(tensors, fields, gate_options(activation, gate_activation, order));
    step.bias = dense(tensors.optional_view<const Wide>(fields["bias"], "bias",
                                                        {kGates * step.hidden_channels}),
                      "bias")
                    .data;
    read(tensors, step, step.from_input, fields, "from_input", kGates);
    read(tensors, step, step.from_hidden, fields, "from_hidden", kGates);
    read(tensors, step, step.hidden, fields, "hidden");
    read(tensors, step, step.new_hidden, fields, "new_hidden");
    read(tensors, step, step.new_cell, fields, "new_cell");
    read(tensors, step, step.gates, fields, "gates", kGates);
    const py::gil_scoped_release unlocked;
    (active_convlstm_kernels().*Kernels).forward(step, threads);
  });
  module.def("backward", [](const py::dict& fields, int activation, int gate_activation,
                            std::string_view order, Index threads) {
    Tensors tensors;
    BackwardGateStep<Narrow, Wide> step{};
    static_cast<GateStep<Wide>&>(step) =
        read_common<Wide>(tensors, fields, gate_options(activation, gate_activation, order));
    read(tensors, step, step.gates, fields, "gates", kGates);
    read(tensors, step, step.new_cell, fields, "new_cell");
    read(tensors, step, step.from_later, fields, "from_later");
    read(tensors, step, step.grad_output, fields, "grad_output");
    read(tensors, step, step.grad_new_hidden, fields, "grad_new_hidden");
    read(tensors, step, step.grad_new_cell, fields, "grad_new_cell");
    read(tensors, step, step.grad_gates, fields, "grad_gates", kGates);
    read(tensors, step, step.grad_hidden, fields, "grad_hidden");
    read(tensors, step, step.grad_cell, fields, "grad_cell");
    read(tensors, step, step.grad_peephole, fields, "grad_peephole", kPeepholes);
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
