// The LSTM's state update and its derivative, on one vector of channels.
#pragma once

#include "rnn/problem.h"
#include "simd/exponential.h"

namespace fcl::FCL_TARGET {

template <class V>
FCL_INLINE V activate(Activation activation, V x) {
  using T = ScalarOf<V>;
  const auto ramp = [x](T width)
                        FCL_LAMBDA { return min(broadcast(T(1)), max(V{}, x / width + T(0.5))); };
  switch (activation) {
    case Activation::kSigmoid: {
      const auto [scale, even, odd] = split_exp<-1>(x);
      return (even - odd) / (scale * (even + odd) + (even - odd));
    }
    case Activation::kTanh: {
      const auto [scale, even, odd] = split_exp<2>(x);
      const V numerator = (scale * even - even) + (scale * odd + odd);  // Exact for tiny x.
      return numerator / (2 * (even - odd) + numerator);
    }
    case Activation::kRelu:
      return max(V{}, x);
    case Activation::kHardSigmoid:
      return ramp(6);
    case Activation::kHardSigmoidKeras2:
      return ramp(5);
    default:
      return x;
  }
}

// Carries a gradient back through an activation whose result was `y`.
template <class V>
FCL_INLINE V through_activation(Activation activation, V y, V gradient) {
  using T = ScalarOf<V>;
  const auto ramp = [&](T width)
                        FCL_LAMBDA { return ((y <= 0) | (y >= 1)) ? V{} : gradient * (1 / width); };
  switch (activation) {
    case Activation::kSigmoid:
      return gradient * (y * (1 - y));
    case Activation::kTanh:
      return gradient * (1 - y * y);
    case Activation::kRelu:
      return y <= 0 ? V{} : gradient;
    case Activation::kHardSigmoid:
      return ramp(6);
    case Activation::kHardSigmoidKeras2:
      return ramp(5);
    default:
      return gradient;
  }
}

// Gates<true> is the plain LSTM, whose choices are made at compile time.
template <bool Plain>
class Gates {
 public:
  Gates(const GateOptions& options, bool peepholes)
      : activation_(options.activation),
        gate_activation_(options.gate_activation),
        peepholes_(peepholes) {}

  bool has_peepholes() const { return !Plain && peepholes_; }

  // Turns the gates' sums into their activations, and updates the cell.
  template <class V>
  FCL_INLINE void update_cell(V (&gates)[kGates], V& cell, const V (&peepholes)[kPeepholes]) const {
    if (has_peepholes()) {
      gates[kInputGate] += peepholes[0] * cell;
      gates[kForgetGate] += peepholes[1] * cell;
    }
    gates[kInputGate] = activate(gate_activation(), gates[kInputGate]);
    gates[kForgetGate] = activate(gate_activation(), gates[kForgetGate]);
    gates[kCandidate] = activate(activation(), gates[kCandidate]);
    cell = gates[kForgetGate] * cell + gates[kInputGate] * gates[kCandidate];
    if (has_peepholes()) gates[kOutputGate] += peepholes[2] * cell;
    gates[kOutputGate] = activate(gate_activation(), gates[kOutputGate]);
  }

  template <class V>
  FCL_INLINE V hidden(V output_gate, V cell) const {
    return output_gate * activate(activation(), cell);
  }

  // Turns the gates' activations into the gradients of their sums, and `grad_cell` into the
  // gradient of the old cell. With peepholes, it turns them into their gradients too.
  template <class V>
  FCL_INLINE void differentiate(V (&gates)[kGates], V old_cell, V cell, V grad_hidden, V& grad_cell,
                                V (&peepholes)[kPeepholes]) const {
    const V input_gate = gates[kInputGate], forget_gate = gates[kForgetGate];
    const V candidate = gates[kCandidate], output_gate = gates[kOutputGate];
    const V activated_cell = activate(activation(), cell);
    gates[kOutputGate] =
        through_activation(gate_activation(), output_gate, grad_hidden * activated_cell);
    grad_cell += through_activation(activation(), activated_cell, grad_hidden * output_gate);
    if (has_peepholes()) grad_cell += peepholes[2] * gates[kOutputGate];
    gates[kInputGate] = through_activation(gate_activation(), input_gate, grad_cell * candidate);
    gates[kForgetGate] = through_activation(gate_activation(), forget_gate, grad_cell * old_cell);
    gates[kCandidate] = through_activation(activation(), candidate, grad_cell * input_gate);
    grad_cell *= forget_gate;
    if (has_peepholes()) {
      grad_cell += peepholes[0] * gates[kInputGate] + peepholes[1] * gates[kForgetGate];
      peepholes[0] = gates[kInputGate] * old_cell;
      peepholes[1] = gates[kForgetGate] * old_cell;
      peepholes[2] = gates[kOutputGate] * cell;
    }
  }

 private:
  Activation activation() const { return Plain ? Activation::kTanh : activation_; }
  Activation gate_activation() const { return Plain ? Activation::kSigmoid : gate_activation_; }

  Activation activation_, gate_activation_;
  bool peepholes_;
};

// Calls body(gates) with the fastest Gates that fit.
template <class Body>
FCL_INLINE void with_gates(const GateOptions& options, bool peepholes, const Body& body) {
  if (!peepholes && options.activation == Activation::kTanh &&
      options.gate_activation == Activation::kSigmoid) {
    body(Gates<true>(options, peepholes));
  } else {
    body(Gates<false>(options, peepholes));
  }
}

}  // namespace fcl::FCL_TARGET
