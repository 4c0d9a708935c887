# mypy: ignore-errors
"""The LSTM. Its sums are those of i, f, g and o, its carry is c, and its peepholes are i, f, o."""

import triton
import triton.language as tl

from fastconvlstm.ops.rnn.triton.activations import activate


@triton.jit
def _evaluate(sums, cell, peepholes, PLAN: tl.constexpr):
    input_sum, forget_sum, candidate_sum, output_sum = sums
    if len(peepholes) > 0:
        input_sum += peepholes[0] * cell
        forget_sum += peepholes[1] * cell
    input_gate, input_slope = activate(input_sum, PLAN.gate_activation)
    forget_gate, forget_slope = activate(forget_sum, PLAN.gate_activation)
    candidate, candidate_slope = activate(candidate_sum, PLAN.activation)
    new_cell = forget_gate * cell + input_gate * candidate
    if len(peepholes) > 0:
        output_sum += peepholes[2] * new_cell
    output_gate, output_slope = activate(output_sum, PLAN.gate_activation)
    squashed, squashed_slope = activate(new_cell, PLAN.activation)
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
def update(sums, cell, peepholes, PLAN: tl.constexpr):
    hidden, new_cell, _ = _evaluate(sums, cell, peepholes, PLAN)
    return hidden, new_cell


@triton.jit
def differentiate(sums, cell, peepholes, grad_hidden, grad_new_cell, PLAN: tl.constexpr):
    _, new_cell, slopes = _evaluate(sums, cell, peepholes, PLAN)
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
    grad_sums = (grad_input, grad_forget, grad_new_cell * by_candidate, grad_output)
    return grad_sums, grad_cell, (grad_input * cell, grad_forget * cell, grad_output * new_cell)
