# mypy: ignore-errors
"""The GRU that resets after the candidate's convolution.

Its sums are those of r and z, then the input's and the hidden state's parts of n. Its parameter is
the bias of the latter.
"""

import triton
import triton.language as tl

from fastconvlstm.ops.rnn.triton.activations import activate


@triton.jit
def _evaluate(sums, hidden, bias, PLAN: tl.constexpr):
    reset_sum, update_sum, input_candidate, hidden_candidate = sums
    if len(bias) > 0:
        hidden_candidate += bias[0]
    reset, reset_slope = activate(reset_sum, PLAN.gate_activation)
    update_gate, update_slope = activate(update_sum, PLAN.gate_activation)
    candidate, slope = activate(input_candidate + reset * hidden_candidate, PLAN.activation)
    by_candidate = (1 - update_gate) * slope
    # The new h's derivatives by each sum, and by the old h.
    slopes = (
        by_candidate * hidden_candidate * reset_slope,
        (hidden - candidate) * update_slope,
        by_candidate,
        by_candidate * reset,
        update_gate,
    )
    return (1 - update_gate) * candidate + update_gate * hidden, slopes


@triton.jit
def update(sums, hidden, bias, PLAN: tl.constexpr):
    new_hidden, _ = _evaluate(sums, hidden, bias, PLAN)
    return new_hidden, new_hidden


@triton.jit
def differentiate(sums, hidden, bias, grad_new, PLAN: tl.constexpr):
    _, slopes = _evaluate(sums, hidden, bias, PLAN)
    by_reset, by_update, by_input, by_hidden, by_old = slopes
    grad_hidden = grad_new * by_hidden
    grad_sums = (grad_new * by_reset, grad_new * by_update, grad_new * by_input, grad_hidden)
    return grad_sums, grad_new * by_old, (grad_hidden,)
