// What the recurrent layers' two bindings share.
#pragma once

#include "bindings/convolutions.h"
#include "rnn/kernels.h"

namespace fcl::rnn {

// ops/rnn/problem.py's Options, which Python converts once for many calls.
struct Options {
  explicit Options(pybind11::handle options);

  Index steps;
  CellOptions cell;
  conv::GeometryOptions geometry;
  bool reverse, recompute;
};

// Those of the instruction set in use.
const Kernels& active_kernels();

void bind_gate_kernels(pybind11::module_ module);

}  // namespace fcl::rnn
