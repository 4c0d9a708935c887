// The activation functions and their derivatives, on one vector.
#pragma once

#include "rnn/cells/traits.h"
#include "simd/exponential.h"

namespace fcl::FCL_TARGET::rnn {

using namespace fcl::rnn;

template <class V>
FCL_INLINE V activate(Activation activation, V x) {
  using T = ScalarOf<V>;
  const auto ramp = [x](T width)
                        FCL_LAMBDA { return min(broadcast(T(1)), max(V{}, x / width + T(0.5))); };
  switch (activation) {
    case Activation::kSigmoid: {
      // A shut gate is exactly zero, since it may multiply a fill value as large as 1e37.
      const auto [scale, even, odd] = split_exp<-1, true>(x);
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
    case Activation::kIdentity:
      break;
  }
  return x;
}

// Carries a gradient back through an activation whose result was `y`.
template <class V>
FCL_INLINE V differentiate(Activation activation, V y, V gradient) {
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
    case Activation::kIdentity:
      break;
  }
  return gradient;
}

// Those of one call. If they are the `Usual` tanh and sigmoid, that is known at compile time.
template <bool Usual>
class Activations {
 public:
  explicit Activations(const CellOptions& options)
      : activation_(options.activation), gate_(options.gate_activation) {}

  template <class V>
  FCL_INLINE V activation(V x) const {
    return activate(of_values(), x);
  }
  template <class V>
  FCL_INLINE V gate(V x) const {
    return activate(of_gates(), x);
  }
  template <class V>
  FCL_INLINE V through_activation(V y, V gradient) const {
    return differentiate(of_values(), y, gradient);
  }
  template <class V>
  FCL_INLINE V through_gate(V y, V gradient) const {
    return differentiate(of_gates(), y, gradient);
  }

 private:
  Activation of_values() const { return Usual ? Activation::kTanh : activation_; }
  Activation of_gates() const { return Usual ? Activation::kSigmoid : gate_; }

  Activation activation_, gate_;
};

}  // namespace fcl::FCL_TARGET::rnn
