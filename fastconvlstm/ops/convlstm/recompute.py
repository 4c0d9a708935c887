"""Trades time for memory: keeps the state every few steps, and redoes the steps between."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import torch
from torch import Tensor

from fastconvlstm.ops.convlstm.problem import (
    Backend,
    Gradients,
    Operands,
    Options,
    ResultGradients,
    Results,
    Saved,
)

# Kept states cost 2T / SPAN maps and one span's gates 5 SPAN, which balance at T = 40. A constant
# keeps shapes simple under torch.compile.
SPAN = 4

_Optional = TypeVar("_Optional", Tensor, Tensor | None)


def span_slices(steps: int, length: int, reverse: bool) -> list[slice]:
    """Cuts the time axis into spans, listed in the order in which they run."""
    spans = [slice(start, min(start + length, steps)) for start in range(0, steps, length)]
    return spans[::-1] if reverse else spans


def cut(sequence: _Optional, span: slice) -> _Optional:
    return None if sequence is None else sequence[span]


def span_call(
    operands: Operands, options: Options, span: slice, state: tuple[Tensor, Tensor] | None
) -> tuple[Operands, Options]:
    """The part of a call that covers `span`, from `state` or else from the call's own."""
    part = operands._replace(input=cut(operands.input, span), mask=cut(operands.mask, span))
    if state is not None:
        part = part._replace(h_0=state[0], c_0=state[1])
    return part, options._replace(steps=span.stop - span.start)


def forward_in_spans(
    forward: Callable[[Operands, Options, Results, None], object],
    operands: Operands,
    options: Options,
    output: Tensor | None,
    length: int,
    ends: Iterable[tuple[Tensor, Tensor]],
) -> None:
    """Runs `length` steps at a time. Each span leaves its state in the next buffers of `ends`."""
    state = None
    for span, end in zip(span_slices(options.steps, length, options.reverse), ends, strict=True):
        forward(*span_call(operands, options, span, state), Results(cut(output, span), *end), None)
        state = end


class Recomputing:
    """A back end that runs another one span by span."""

    def __init__(self, kernels: Backend) -> None:
        self.kernels = kernels

    def allocate_saved(self, operands: Operands, options: Options) -> Saved:
        shape = ((options.steps - 1) // SPAN, *operands.state_shape)
        cells = operands.weight_hh.new_empty(shape, dtype=options.accumulator_dtype)
        return Saved(cells.new_empty(0), cells, torch.empty_like(cells))

    def forward(
        self, operands: Operands, options: Options, results: Results, saved: Saved | None
    ) -> None:
        if saved is None:
            return self.kernels.forward(operands, options, results, None)
        ends = [*zip(saved.hiddens, saved.cells, strict=True), (results.h_n, results.c_n)]
        forward_in_spans(self.kernels.forward, operands, options, results.output, SPAN, ends)

    def backward(
        self,
        operands: Operands,
        options: Options,
        saved: Saved,
        incoming: ResultGradients,
        gradients: Gradients,
    ) -> None:
        def new_state() -> Tensor:
            return saved.cells.new_empty(operands.state_shape)

        of_parameters = gradients[1:5]
        totals = [
            None if gradient is None else torch.zeros_like(gradient, dtype=saved.cells.dtype)
            for gradient in of_parameters
        ]
        starts = [None, *zip(saved.hiddens, saved.cells, strict=True)]
        spans = span_slices(options.steps, SPAN, options.reverse)
        of_end = incoming.h_n, incoming.c_n
        for span, start in zip(spans[::-1], starts[::-1], strict=True):
            call = span_call(operands, options._replace(return_sequences=False), span, start)
            span_saved = self.kernels.allocate_saved(*call)
            self.kernels.forward(*call, Results(None, new_state(), new_state()), span_saved)
            of_start = gradients[5:] if start is None else (new_state(), new_state())
            self.kernels.backward(
                *call,
                span_saved,
                ResultGradients(cut(incoming.output, span), *of_end),
                Gradients(cut(gradients.input, span), *of_parameters, *of_start),
            )
            del span_saved  # Or two spans' worth would be alive at once.
            of_end = of_start
            for total, gradient in zip(totals, of_parameters, strict=True):
                if total is not None and gradient is not None:
                    total += gradient
        for total, gradient in zip(totals, of_parameters, strict=True):
            if total is not None and gradient is not None:
                gradient.copy_(total)
