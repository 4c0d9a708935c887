"""The definition of the op in plain PyTorch: the oracle, and the back end of last resort."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fastconvlstm.ops.rnn.convolution import convolve, same_margins
from fastconvlstm.ops.rnn.problem import Operands, Options, Results

ACTIVATION_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "relu": torch.relu,
    # Not F.hardsigmoid, which has no second derivative and a slope rounded to float32.
    "hard_sigmoid": lambda x: F.hardtanh(x / 6 + 0.5, 0.0, 1.0),
    "hard_sigmoid_keras2": lambda x: F.hardtanh(x / 5 + 0.5, 0.0, 1.0),
    "identity": lambda x: x,
}


def update_state(
    gates: Tensor, cell: Tensor, peephole: Tensor | None, options: Options
) -> tuple[Tensor, Tensor]:
    """Gives the new hidden and cell states from the gates' sums, (B, 4C, *S)."""
    activation = ACTIVATION_FUNCTIONS[options.activation]
    gate_activation = ACTIVATION_FUNCTIONS[options.gate_activation]
    in_stored_order = gates.chunk(4, dim=1)
    input_gate, forget_gate, candidate, output_gate = (
        in_stored_order[options.gate_order.index(name)] for name in "ifgo"
    )
    if peephole is not None:
        input_peephole, forget_peephole, output_peephole = peephole.chunk(3)
        input_gate = input_gate + input_peephole * cell
        forget_gate = forget_gate + forget_peephole * cell
    cell = gate_activation(forget_gate) * cell + gate_activation(input_gate) * activation(candidate)
    if peephole is not None:
        output_gate = output_gate + output_peephole * cell
    return gate_activation(output_gate) * activation(cell), cell


def conv_lstm(operands: Operands, options: Options) -> Results:
    input, weight_ih, weight_hh, bias, peephole, h_0, c_0, mask = operands
    dtype, accumulator_dtype = options.dtype, options.accumulator_dtype()
    margins = same_margins(weight_hh.shape[2:])
    over_map = (1,) * len(margins)
    if peephole is not None and peephole.dim() == 1:
        peephole = peephole.reshape(-1, *over_map)
    weight = (weight_hh if weight_ih is None else torch.cat([weight_ih, weight_hh], 1)).to(dtype)
    zeros = weight.new_zeros(operands.state_shape())
    hidden = (zeros if h_0 is None else h_0).to(dtype)
    cell = (zeros if c_0 is None else c_0).to(accumulator_dtype)
    if mask is not None:
        mask = mask.reshape(*mask.shape, 1, *over_map)
        input = None if input is None else torch.where(mask, input, 0)
    frames = None if input is None else input.to(dtype).unbind(0)

    outputs = []
    for step in reversed(range(options.steps)) if options.reverse else range(options.steps):
        joined = hidden
        if frames is not None and weight_ih is not None:
            joined = torch.cat([frames[step], hidden], 1)
        gates = convolve(joined, weight, margins, options.padding_mode).to(accumulator_dtype)
        if frames is not None and weight_ih is None:
            gates = gates + frames[step]
        if bias is not None:
            gates = gates + bias.reshape(-1, *over_map)
        output, new_cell = update_state(gates, cell, peephole, options)
        output = output.to(dtype)
        if mask is None:
            hidden, cell = output, new_cell
        else:
            hidden = torch.where(mask[step], output, hidden)
            cell = torch.where(mask[step], new_cell, cell)
            output = torch.where(mask[step], output, 0)
        if options.return_sequences:
            outputs.append(output)

    sequence = None
    if options.return_sequences:
        in_order = outputs[::-1] if options.reverse else outputs
        sequence = torch.stack(in_order, int(options.batch_major)).contiguous()
        sequence = sequence.transpose(0, 1) if options.batch_major else sequence
    # A copy, since autograd may have saved c and users may change it in place.
    c_n = cell.to(options.cell_dtype, copy=True).contiguous()
    return Results(sequence, hidden.contiguous(), c_n)
