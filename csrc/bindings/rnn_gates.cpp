// Binds the gate kernels. A step is one of gate_kernels.py's.
#include "bindings/rnn.h"

namespace py = pybind11;

namespace fcl::rnn {
namespace {

// Reads a step's tensors into a struct that starts with a GateStep.
template <class Step, class Wide>
class Reader {
 public:
  Reader(py::handle fields, int stage, const Options& options)
      : cell(kCells[options.cell.cell]), fields_(fields) {
    if (stage < 0 || stage >= cell.stages)
      refuse("stage", "one of the cell's", std::to_string(stage));
    const py::object carry = fields.attr("carry"), parameter = fields.attr("parameter");
    step.batch = size_of(carry, 0, "carry");
    step.pixels = size_of(carry, 1, "carry");
    step.hidden_channels = at_least(1, size_of(carry, 2, "carry"), "hidden_channels");
    step.options = options.cell;
    step.stage = stage;
    stage_gates = cell.first_gate[stage + 1] - cell.first_gate[stage];
    const bool per_pixel = size_of(parameter, 0, "parameter") > 1;
    const Index width = cell.parameters * step.hidden_channels;
    step.parameter = tensors.optional_dense<const Wide>(parameter, "parameter",
                                                        {per_pixel ? step.pixels : 1, width});
    step.parameter_stride = per_pixel ? width : 0;
    step.mask =
        tensors.optional_dense<const std::uint8_t>(fields.attr("mask"), "mask", {step.batch});
    read(step.carry, "carry");
  }

  template <class T>
  void read(T*& field, const char* name, Index parts = 1) {
    field = tensors.optional_dense<T>(fields_.attr(name), name,
                                      {step.batch, step.pixels, parts * step.hidden_channels});
  }

  const CellTraits& cell;
  Step step{};
  Index stage_gates;
  Tensors tensors;

 private:
  const py::handle fields_;
};

template <class Narrow, class Wide, GateKernels<Narrow, Wide> Kernels::* Which>
void forward_gates(py::handle fields, int stage, const Options& options, Index threads) {
  Reader<ForwardGateStep<Narrow, Wide>, Wide> reader(fields, stage, options);
  auto& step = reader.step;
  step.bias = reader.tensors.template optional_dense<const Wide>(
      fields.attr("bias"), "bias", {reader.cell.gates * step.hidden_channels});
  reader.read(step.from_input, "from_input", reader.cell.gates);
  reader.read(step.from_hidden, "from_hidden", reader.stage_gates);
  reader.read(step.hidden, "hidden");
  reader.read(step.new_hidden, "new_hidden");
  reader.read(step.new_carry, "new_carry");
  reader.read(step.sums, "sums", reader.cell.saved - 1);
  at_least(1, threads, "threads");
  const py::gil_scoped_release unlocked;
  (active_kernels().*Which).forward(step, threads);
}

template <class Narrow, class Wide, GateKernels<Narrow, Wide> Kernels::* Which>
void backward_gates(py::handle fields, int stage, const Options& options, Index threads) {
  Reader<BackwardGateStep<Narrow, Wide>, Wide> reader(fields, stage, options);
  auto& step = reader.step;
  reader.read(step.sums, "sums", reader.cell.saved - 1);
  reader.read(step.new_carry, "new_carry");
  reader.read(step.from_later, "from_later");
  reader.read(step.grad_output, "grad_output");
  reader.read(step.grad_new_hidden, "grad_new_hidden");
  reader.read(step.grad_new_carry, "grad_new_carry");
  reader.read(step.grad_from_input, "grad_from_input", reader.cell.gates);
  reader.read(step.grad_from_hidden, "grad_from_hidden", reader.stage_gates);
  reader.read(step.grad_hidden, "grad_hidden");
  reader.read(step.grad_carry, "grad_carry");
  reader.read(step.grad_parameter, "grad_parameter", reader.cell.parameters);
  at_least(1, threads, "threads");
  const py::gil_scoped_release unlocked;
  (active_kernels().*Which).backward(step, threads);
}

template <class Narrow, class Wide, GateKernels<Narrow, Wide> Kernels::* Which>
void bind_for_dtype(py::module_ module) {
  module.def("forward", forward_gates<Narrow, Wide, Which>);
  module.def("backward", backward_gates<Narrow, Wide, Which>);
}

}  // namespace

void bind_gate_kernels(py::module_ module) {
  bind_for_dtype<double, double, &Kernels::float64_gates>(module.def_submodule("float64_gates"));
  bind_for_dtype<BFloat16, float, &Kernels::bfloat16_gates>(module.def_submodule("bfloat16_gates"));
}

}  // namespace fcl::rnn
