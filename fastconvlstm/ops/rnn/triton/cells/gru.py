# mypy: ignore-errors
"""The GRU that resets h before the candidate's convolution. Its sums are those of r, z and n."""

import triton
import triton.language as tl

from fastconvlstm.ops.rnn.triton.activations import activate


@triton.jit
def update(sums, hidden, PLAN: tl.constexpr):
    if PLAN.stage == 0:
        reset, _ = activate(sums[0], PLAN.gate_activation)
        return reset * hidden, hidden
    else:
        update_gate, _ = activate(sums[1], PLAN.gate_activation)
        candidate, _ = activate(sums[2], PLAN.activation)
        new_hidden = (1 - update_gate) * candidate + update_gate * hidden
        return new_hidden, new_hidden


@triton.jit
def differentiate(sums, hidden, grad_result, grad_carry, PLAN: tl.constexpr):
    """The candidate's stage hands the whole gradient of the new h to the gates' stage."""
    update_gate, update_slope = activate(sums[1], PLAN.gate_activation)
    candidate, candidate_slope = activate(sums[2], PLAN.activation)
    if PLAN.stage == 1:
        grad_new = grad_result + grad_carry
        return (grad_new * (1 - update_gate) * candidate_slope,), grad_new, ()
    else:  # The result was r * h.
        reset, reset_slope = activate(sums[0], PLAN.gate_activation)
        grad_reset = grad_result * hidden * reset_slope
        grad_update = grad_carry * (hidden - candidate) * update_slope
        return (grad_reset, grad_update), grad_carry * update_gate + grad_result * reset, ()
