// The two GRUs. See cells.h for what `at` and `with` offer.
#pragma once

#include "rnn/activations.h"

namespace fcl::FCL_TARGET::rnn {

// The reset gate scales h before the candidate's convolution, which is therefore a second stage.
struct Gru {
  enum { kReset, kUpdate, kCandidate };

  template <int Stage, class Site, class Functions>
  static FCL_INLINE void forward(Site& at, const Functions& with) {
    if constexpr (Stage == 0) {
      const auto reset = with.gate(at.sum(kReset));
      at.save(kReset, reset);
      at.hand_on(kUpdate, with.gate(at.sum(kUpdate)));
      at.set_next_input(reset * at.carry());
    } else {
      const auto update = at.handed_on(kUpdate), candidate = with.activation(at.sum(kCandidate));
      at.save(kCandidate, candidate);
      at.set_carry((1 - update) * candidate + update * at.carry());
    }
  }

  // What the second stage convolved.
  template <class Site>
  static FCL_INLINE auto next_input(const Site& at) {
    return at.saved(kReset) * at.old_carry();
  }

  // The second stage runs first, and leaves the whole gradient of the new h as that of the carry.
  template <int Stage, class Site, class Functions>
  static FCL_INLINE void backward(Site& at, const Functions& with) {
    const auto update = at.saved(kUpdate), candidate = at.saved(kCandidate);
    if constexpr (Stage == 1) {
      const auto grad_new = at.grad_hidden() + at.grad_carry();
      at.set_grad_sum(kCandidate, with.through_activation(candidate, grad_new * (1 - update)));
      at.set_grad_carry(grad_new);
    } else {
      const auto reset = at.saved(kReset), hidden = at.old_carry();
      const auto grad_new = at.grad_carry(), grad_scaled = at.grad_hidden();
      at.set_grad_sum(kReset, with.through_gate(reset, grad_scaled * hidden));
      at.set_grad_sum(kUpdate, with.through_gate(update, grad_new * (hidden - candidate)));
      at.set_grad_carry(grad_new * update + grad_scaled * reset);
    }
  }
};

// The reset gate scales h's share of the candidate, as in nn.GRU. The parameter is that share's
// bias.
struct GruResetAfter {
  enum { kReset, kUpdate, kCandidate, kFromHidden };

  template <int Stage, class Site, class Functions>
  static FCL_INLINE void forward(Site& at, const Functions& with) {
    const auto reset = with.gate(at.sum(kReset)), update = with.gate(at.sum(kUpdate));
    const auto from_hidden = at.hidden_sum(kCandidate) + at.parameter(0);
    const auto candidate = with.activation(at.input_sum(kCandidate) + reset * from_hidden);
    at.save(kReset, reset);
    at.save(kUpdate, update);
    at.save(kCandidate, candidate);
    at.save(kFromHidden, from_hidden);
    at.set_carry((1 - update) * candidate + update * at.carry());
  }

  template <int Stage, class Site, class Functions>
  static FCL_INLINE void backward(Site& at, const Functions& with) {
    const auto reset = at.saved(kReset), update = at.saved(kUpdate),
               candidate = at.saved(kCandidate);
    const auto grad_new = at.grad_hidden() + at.grad_carry();
    const auto grad_candidate = with.through_activation(candidate, grad_new * (1 - update));
    at.set_grad_sum(kReset, with.through_gate(reset, grad_candidate * at.saved(kFromHidden)));
    at.set_grad_sum(kUpdate, with.through_gate(update, grad_new * (at.old_carry() - candidate)));
    at.set_grad_sums(kCandidate, grad_candidate, grad_candidate * reset);
    at.add_grad_parameter(0, grad_candidate * reset);
    at.set_grad_carry(grad_new * update);
  }
};

}  // namespace fcl::FCL_TARGET::rnn
