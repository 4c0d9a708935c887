# mypy: ignore-errors
"""Each cell's pointwise arithmetic and its derivative, on tiles in registers.

`sums` has a tile for each of the cell's gates, in its default order: the sum of both convolutions
and the bias. The hidden convolution of a gate in `Cell.kept_apart` follows as a tile of its own.
`update` gets the sums of the stages so far, and `differentiate` gets all of them. `parameter` has a
tile for each C channels of the cell's parameter, or none.
"""

import triton
import triton.language as tl

from fastconvlstm.ops.rnn.triton.cells import gru, gru_reset_after, lstm


@triton.jit
def update(sums, carry, parameter, PLAN: tl.constexpr):
    """Gives the stage's `new_hidden` and `new_carry`."""
    if PLAN.cell == "lstm":
        return lstm.update(sums, carry, parameter, PLAN)
    elif PLAN.cell == "gru":
        return gru.update(sums, carry, PLAN)
    else:
        tl.static_assert(PLAN.cell == "gru_reset_after")
        return gru_reset_after.update(sums, carry, parameter, PLAN)


@triton.jit
def differentiate(sums, carry, parameter, grad_hidden, grad_carry, PLAN: tl.constexpr):
    """From those of its results, gives the gradients of the stage's sums, carry and parameter."""
    if PLAN.cell == "lstm":
        return lstm.differentiate(sums, carry, parameter, grad_hidden, grad_carry, PLAN)
    elif PLAN.cell == "gru":
        return gru.differentiate(sums, carry, grad_hidden, grad_carry, PLAN)
    else:
        tl.static_assert(PLAN.cell == "gru_reset_after")
        return gru_reset_after.differentiate(sums, carry, parameter, grad_hidden + grad_carry, PLAN)
