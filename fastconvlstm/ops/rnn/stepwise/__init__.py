"""A back end for any device: torch's convolution around a pair of fused gate kernels.

Only the hidden state's convolution has to wait for the step before. The input projection and the
gradients of the input and the weights are hoisted: each is one call over a span of steps.
"""

import math

from fastconvlstm.ops.rnn.cells import CELLS
from fastconvlstm.ops.rnn.gate_kernels import GateKernels
from fastconvlstm.ops.rnn.problem import (
    Cache,
    Gradients,
    Operands,
    Options,
    ResultGradients,
    Results,
    Saved,
)
from fastconvlstm.ops.rnn.stepwise.backward import BackwardPass
from fastconvlstm.ops.rnn.stepwise.forward import ForwardPass
from fastconvlstm.ops.rnn.stepwise.layout import Layout


def allocate_saved(operands: Operands, options: Options) -> Saved:
    """Each step's `sums` and `new_carry`, and by stage each step's `new_hidden`."""
    batch, channels, *map_size = operands.state_shape(options)
    like, cell = operands.weight_hh, CELLS[options.cell]
    rows = (options.steps, batch, math.prod(map_size))
    return Saved(
        like.new_empty((*rows, (len(cell.saves) - 1) * channels), dtype=options.dtype),
        like.new_empty((*rows, channels), dtype=options.accumulator_dtype()),
        like.new_empty((len(cell.stages), *rows, channels), dtype=options.dtype),
    )


class Stepwise:
    """The `Backend` that a pair of gate kernels makes."""

    allocate_saved = staticmethod(allocate_saved)

    def __init__(self, kernels: GateKernels) -> None:
        self.kernels = kernels

    def forward(
        self,
        operands: Operands,
        options: Options,
        results: Results,
        saved: Saved | None,
        cache: Cache,
    ) -> None:
        ForwardPass(operands, options, self.kernels, Layout(), cache).run(results, saved)

    def backward(
        self,
        operands: Operands,
        options: Options,
        saved: Saved,
        incoming: ResultGradients,
        gradients: Gradients,
        cache: Cache,
    ) -> None:
        BackwardPass(operands, options, self.kernels, Layout(), cache).run(
            saved, incoming, gradients
        )
