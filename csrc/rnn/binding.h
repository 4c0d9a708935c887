// What the ConvLSTM's two bindings share.
#pragma once

#include <string_view>

#include "bindings/tensors.h"
#include "rnn/kernels.h"

namespace fcl {

inline GateOptions gate_options(int activation, int gate_activation, std::string_view order) {
  for (const int index : {activation, gate_activation}) {
    if (index < 0 || index > static_cast<int>(Activation::kIdentity)) {
      throw pybind11::value_error("activation: expected a known one, got " + std::to_string(index));
    }
  }
  GateOptions options{Activation(activation), Activation(gate_activation), {}};
  for (int gate = 0; gate < kGates; ++gate) {
    const auto position = order.find("ifgo"[gate]);
    if (order.size() != kGates || position == order.npos) {
      throw pybind11::value_error("gate_order: expected an order of 'ifgo', got " +
                                  std::string(order));
    }
    options.position[gate] = static_cast<int>(position);
  }
  return options;
}

inline Index at_least_one(Index value, const char* name) {
  if (value >= 1) return value;
  throw pybind11::value_error(std::string(name) + ": expected at least 1, got " +
                              std::to_string(value));
}

template <class T, int Rank>
View<T, Rank> dense(const View<T, Rank>& array, const char*) {
  return array;
}

void bind_gate_kernels(pybind11::module_ module);

}  // namespace fcl
