# mypy: ignore-errors
"""The gate arithmetic of `reference.update_state` and its derivative, on a tile of values."""

import math

import triton
import triton.language as tl

# exp2 is one instruction, where exp spends three more on denormals.
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _tanh(x):
    # Near zero the exponential's form cancels, and four terms of the series are exact to rounding.
    near_zero: tl.constexpr = 0.01 if x.dtype == tl.float64 else 0.2
    square = x * x
    series = x + x * square * (square * (square * (-17 / 315) + 2 / 15) - 1 / 3)
    return tl.where(tl.abs(x) < near_zero, series, 1 - 2 / (tl.exp2(x * (2 * _LOG2_E)) + 1))


@triton.jit
def _activate(x, NAME: tl.constexpr):
    """Gives the value and the slope. The clamps use `where`, as `maximum` would swallow a NaN."""
    if NAME == "sigmoid":
        value = 1 / (1 + tl.exp2(x * -_LOG2_E))
        slope = value * (1 - value)
    elif NAME == "tanh":
        value = _tanh(x)
        slope = 1 - value * value
    elif NAME == "relu":
        value = tl.where(x < 0, 0, x)
        slope = (value != 0).to(x.dtype)
    elif NAME == "identity":
        value = x
        slope = tl.full(x.shape, 1, x.dtype)
    else:
        tl.static_assert(NAME == "hard_sigmoid" or NAME == "hard_sigmoid_keras2")
        width: tl.constexpr = 6 if NAME == "hard_sigmoid" else 5
        value = tl.where(x <= -width / 2, 0, tl.where(x >= width / 2, 1, x * (1 / width) + 0.5))
        slope = (tl.abs(x) < width / 2).to(x.dtype) * (1 / width)
    return value, slope


@triton.jit
def update_state(sums, cell, peepholes, PLAN: tl.constexpr):
    """Gives the new hidden and cell states, and the terms that `differentiate` needs.

    `sums` holds the tiles i, f, g, o, and `peepholes` i, f, o or nothing.
    """
    input_sum, forget_sum, candidate_sum, output_sum = sums
    if len(peepholes) > 0:
        input_sum += peepholes[0] * cell
        forget_sum += peepholes[1] * cell
    input_gate, input_slope = _activate(input_sum, PLAN.gate_activation)
    forget_gate, forget_slope = _activate(forget_sum, PLAN.gate_activation)
    candidate, candidate_slope = _activate(candidate_sum, PLAN.activation)
    new_cell = forget_gate * cell + input_gate * candidate
    if len(peepholes) > 0:
        output_sum += peepholes[2] * new_cell
    output_gate, output_slope = _activate(output_sum, PLAN.gate_activation)
    squashed, squashed_slope = _activate(new_cell, PLAN.activation)
    # The new cell's derivatives by the cell and by i, f, g; the hidden's by the new cell and by o.
    slopes = (
        forget_gate,
        input_slope * candidate,
        forget_slope * cell,
        candidate_slope * input_gate,
        squashed_slope * output_gate,
        output_slope * squashed,
    )
    return output_gate * squashed, new_cell, slopes


@triton.jit
def differentiate(slopes, peepholes, grad_hidden, grad_new_cell):
    """Gives the gradients of the sums i, f, g, o and of the old cell state."""
    by_cell, by_input, by_forget, by_candidate, by_new_cell, by_output = slopes
    grad_output = grad_hidden * by_output
    grad_new_cell += grad_hidden * by_new_cell
    if len(peepholes) > 0:
        grad_new_cell += grad_output * peepholes[2]
    grad_input = grad_new_cell * by_input
    grad_forget = grad_new_cell * by_forget
    grad_cell = grad_new_cell * by_cell
    if len(peepholes) > 0:
        grad_cell += grad_input * peepholes[0] + grad_forget * peepholes[1]
    return (grad_input, grad_forget, grad_new_cell * by_candidate, grad_output), grad_cell
