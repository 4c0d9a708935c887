// The extension module. It knows nothing of torch, so one binary serves every torch version.
#include <pybind11/pybind11.h>

#include <string>

#include "bindings/tensors.h"
#include "runtime/interrupts.h"
#include "runtime/targets.h"
#include "runtime/threads.h"
#include "runtime/workspace.h"

namespace py = pybind11;

namespace fcl {

void bind_conv(py::module_ module);
void bind_rnn(py::module_ module);
void bind_tree_crf(py::module_ module);

namespace {

py::list runnable_targets() {
  py::list names;
  for (int target = 0; target < target_count(); ++target) {
    if (target_runs_here(target)) names.append(target_name(target));
  }
  return names;
}

void set_target(const std::string& name) {
  for (int target = 0; target < target_count(); ++target) {
    if (name == target_name(target) && target_runs_here(target)) return set_active_target(target);
  }
  throw py::value_error("instruction set: expected one of " +
                        std::string(py::str(runnable_targets())) + ", got '" + name + "'");
}

bool has_signal_raised() {
  const py::gil_scoped_acquire locked;
  return PyErr_CheckSignals() != 0;
}

void keep_signals_error(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Interrupted&) {
  }
}

}  // namespace
}  // namespace fcl

PYBIND11_MODULE(_native, module, py::mod_gil_not_used()) {
  module.def("targets", fcl::runnable_targets);
  module.def("target", [] { return fcl::target_name(fcl::active_target()); });
  module.def("set_target", fcl::set_target);
  module.def("has_bfloat16_matrix_unit", fcl::has_bfloat16_matrix_unit);
  module.def(
      "set_parallel_for",
      [](std::uintptr_t address, bool work_stealing) {
        fcl::set_parallel_for(reinterpret_cast<fcl::ParallelFor>(address), work_stealing);
      },
      py::arg("address"), py::arg("work_stealing") = true);
  module.def("set_framework", fcl::set_framework);
  module.def("workspace_peak", fcl::workspace_peak, py::arg("reset") = false);
  fcl::set_interrupt_poll(fcl::has_signal_raised);
  py::register_local_exception_translator(fcl::keep_signals_error);

  fcl::bind_conv(module.def_submodule("conv"));
  fcl::bind_rnn(module.def_submodule("rnn"));
  fcl::bind_tree_crf(module.def_submodule("tree_crf"));
}
