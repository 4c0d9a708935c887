// The LSTM, with optional peepholes. See cells.h for what `at` and `with` offer.
#pragma once

#include "rnn/activations.h"

namespace fcl::FCL_TARGET::rnn {

struct Lstm {
  enum { kInputGate, kForgetGate, kCandidate, kOutputGate };

  template <int Stage, class Site, class Functions>
  static FCL_INLINE void forward(Site& at, const Functions& with) {
    auto cell = at.carry();
    auto input_gate = at.sum(kInputGate), forget_gate = at.sum(kForgetGate);
    if (at.has_parameter()) {
      input_gate += at.parameter(0) * cell;
      forget_gate += at.parameter(1) * cell;
    }
    input_gate = with.gate(input_gate);
    forget_gate = with.gate(forget_gate);
    const auto candidate = with.activation(at.sum(kCandidate));
    cell = forget_gate * cell + input_gate * candidate;
    auto output_gate = at.sum(kOutputGate);
    if (at.has_parameter()) output_gate += at.parameter(2) * cell;
    output_gate = with.gate(output_gate);
    at.save(kInputGate, input_gate);
    at.save(kForgetGate, forget_gate);
    at.save(kCandidate, candidate);
    at.save(kOutputGate, output_gate);
    at.set_carry(cell, output_gate);
  }

  template <class V, class Functions>
  static FCL_INLINE V hidden(V cell, V output_gate, const Functions& with) {
    return output_gate * with.activation(cell);
  }

  template <int Stage, class Site, class Functions>
  static FCL_INLINE void backward(Site& at, const Functions& with) {
    const auto input_gate = at.saved(kInputGate), forget_gate = at.saved(kForgetGate);
    const auto candidate = at.saved(kCandidate), output_gate = at.saved(kOutputGate);
    const auto old_cell = at.old_carry(), cell = at.new_carry(), grad_hidden = at.grad_hidden();
    const auto activated_cell = with.activation(cell);
    const auto grad_output_gate = with.through_gate(output_gate, grad_hidden * activated_cell);
    auto grad_cell =
        at.grad_carry() + with.through_activation(activated_cell, grad_hidden * output_gate);
    if (at.has_parameter()) grad_cell += at.parameter(2) * grad_output_gate;
    const auto grad_input_gate = with.through_gate(input_gate, grad_cell * candidate);
    const auto grad_forget_gate = with.through_gate(forget_gate, grad_cell * old_cell);
    at.set_grad_sum(kInputGate, grad_input_gate);
    at.set_grad_sum(kForgetGate, grad_forget_gate);
    at.set_grad_sum(kCandidate, with.through_activation(candidate, grad_cell * input_gate));
    at.set_grad_sum(kOutputGate, grad_output_gate);
    grad_cell *= forget_gate;
    if (at.has_parameter()) {
      grad_cell += at.parameter(0) * grad_input_gate + at.parameter(1) * grad_forget_gate;
      at.add_grad_parameter(0, grad_input_gate * old_cell);
      at.add_grad_parameter(1, grad_forget_gate * old_cell);
      at.add_grad_parameter(2, grad_output_gate * cell);
    }
    at.set_grad_carry(grad_cell);
  }
};

}  // namespace fcl::FCL_TARGET::rnn
