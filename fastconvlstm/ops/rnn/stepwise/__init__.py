"""A back end for any device: torch's convolution around a pair of fused gate kernels.

Only the hidden state's convolution has to wait for the step before. The input projection and the
gradients of the input and the weights are hoisted: each is one call over a span of steps.
"""

import inspect
import math
from types import SimpleNamespace
from typing import Any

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


class _LstmKernels:
    """Adapts kernels that know only the LSTM's names."""

    def __init__(self, kernels: Any) -> None:
        self.kernels = kernels

    def _rename(self, step: Any) -> Any:
        names = {"sums": "gates", "grad_from_input": "grad_gates"}
        tensors = {
            names.get(name, name).replace("carry", "cell").replace("parameter", "peephole"): each
            for name, each in step._asdict().items()
        }
        return SimpleNamespace(_asdict=lambda: tensors)

    def forward(self, step: Any, stage: int, options: Options) -> None:
        self.kernels.forward(self._rename(step), options)

    def backward(self, step: Any, stage: int, options: Options) -> None:
        self.kernels.backward(self._rename(step), options)


class Stepwise:
    """The `Backend` that a pair of gate kernels makes."""

    allocate_saved = staticmethod(allocate_saved)

    def __init__(self, kernels: GateKernels) -> None:
        takes_stages = "stage" in inspect.signature(kernels.forward).parameters
        self.kernels = kernels if takes_stages else _LstmKernels(kernels)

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
