"""The factors of one step's weight gradients, and their product over many steps.

The factors are the gradient of the gates' sums, the input of each of the cell's stages, and x.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from fastconvlstm.ops.conv import passes as conv
from fastconvlstm.ops.conv.problem import Options as ConvOptions
from fastconvlstm.ops.conv.reference import same_margins
from fastconvlstm.ops.deferral import Deferral, Shape
from fastconvlstm.ops.rnn import cpu_fused
from fastconvlstm.ops.rnn.cells import CELLS
from fastconvlstm.ops.rnn.problem import Cache, Gradients, Operands, Options, ResultGradients, Saved

_WEIGHT_IH, _WEIGHT_HH = map(Operands._fields.index, ("weight_ih", "weight_hh"))


def _deferred_input(operands: Operands, options: Options) -> Tensor | None:
    """x, if its convolution has the same incoming gradient as the hidden state's."""
    return None if operands.weight_ih is None or CELLS[options.cell].kept_apart else operands.input


def _positions(operands: Operands, options: Options) -> tuple[int, ...]:
    is_step = options.steps == 1 and operands.mask is None and not options.recompute
    if not is_step or options.dtype != torch.float32:
        return ()
    has_input = _deferred_input(operands, options) is not None
    return (_WEIGHT_HH, _WEIGHT_IH) if has_input else (_WEIGHT_HH,)


def _factor_shapes(operands: Operands, options: Options) -> tuple[Shape, ...]:
    cell, state = CELLS[options.cell], operands.state_shape(options)
    shapes = (state[0], len(cell.gates) * state[1], *state[2:]), *[state] * len(cell.stages)
    input = _deferred_input(operands, options)
    return shapes if input is None else (*shapes, input.shape[1:])


def _backward(
    operands: Operands,
    options: Options,
    saved: Saved,
    incoming: ResultGradients,
    gradients: Gradients,
    cache: Cache,
) -> list[Tensor]:
    cell, like = CELLS[options.cell], saved.gates
    batch, channels, *map_size = state_shape = operands.state_shape(options)
    sums = like.new_empty(1, batch, len(cell.gates) * channels, *map_size)
    second_input = like.new_empty(1, *state_shape) if len(cell.stages) > 1 else None
    cpu_fused.backward(operands, options, saved, incoming, gradients, cache, sums, second_input)
    hidden = like.new_zeros(state_shape) if operands.h_0 is None else operands.h_0
    factors = sums, hidden, second_input, _deferred_input(operands, options)
    return [factor for factor in factors if factor is not None]


def _multiply(options: Options, factors: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
    cell, (sums, *inputs), of_hidden = CELLS[options.cell], factors, gradients[0]
    _, channels, *kernel_size = of_hidden.shape
    ones, (before, after) = (1,) * len(kernel_size), zip(*same_margins(kernel_size), strict=True)
    geometry = ConvOptions("cpu", ones, ones, before, after, options.padding_mode)

    stages = {gate: stage for stage, gates in enumerate(cell.stages) for gate in gates}
    rows = slice(0, 0)
    for stage, gates in itertools.groupby(options.gate_order, stages.__getitem__):
        rows = slice(rows.stop, rows.stop + len(list(gates)) * channels)
        conv.fill_weight_gradient(geometry, (inputs[stage], sums[:, rows]), (of_hidden[rows],))
    if len(gradients) > 1:
        if options.has_geometry():
            geometry = ConvOptions(*(getattr(options, name) for name in ConvOptions._fields[:-1]))
        conv.fill_weight_gradient(geometry, (inputs[-1], sums), gradients[1:])


DEFERRAL = Deferral(_positions, _factor_shapes, _backward, _multiply, expects_loop=True)
