"""Trades time for memory: keeps the state every few steps, and redoes the steps between."""

import math
from collections.abc import Callable, Iterable
from typing import TypeVar

import torch
from torch import Tensor

from fastconvlstm.ops.rnn.problem import (
    Backend,
    Gradients,
    Operands,
    Options,
    ResultGradients,
    Results,
    Saved,
    State,
)

# The state before every other span is kept. That costs T / SPAN maps and one span's gates 5 SPAN,
# which balance at T = 80. A constant keeps shapes simple under torch.compile.
SPAN = 4
_SPARE = 2  # Values after the kept states, since torch.compile specialises on sizes of 0 and 1.

_Optional = TypeVar("_Optional", Tensor, Tensor | None)


def span_slices(steps: int, length: int, reverse: bool) -> list[slice]:
    """Cuts the time axis into spans, listed in the order in which they run."""
    spans = [slice(start, min(start + length, steps)) for start in range(0, steps, length)]
    return spans[::-1] if reverse else spans


def cut(sequence: _Optional, span: slice) -> _Optional:
    return None if sequence is None else sequence[span]


def span_call(
    operands: Operands, options: Options, span: slice, state: State | None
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
    ends: Iterable[State],
) -> None:
    """Runs `length` steps at a time. Each span leaves its state in the next buffers of `ends`."""
    state = None
    for span, end in zip(span_slices(options.steps, length, options.reverse), ends, strict=True):
        forward(*span_call(operands, options, span, state), Results(cut(output, span), *end), None)
        state = end


def _kept_states(operands: Operands, saved: Saved) -> list[State]:
    hiddens, cells = (
        flat[:-_SPARE].view(-1, *operands.state_shape()) for flat in (saved.hiddens, saved.cells)
    )
    return list(zip(hiddens, cells, strict=True))


def _new_state(operands: Operands, saved: Saved) -> State:
    shape = operands.state_shape()
    return saved.cells.new_empty(shape), saved.cells.new_empty(shape)


class Recomputing:
    """A back end that runs another one span by span."""

    def __init__(self, kernels: Backend) -> None:
        self.kernels = kernels

    def allocate_saved(self, operands: Operands, options: Options) -> Saved:
        size = (options.steps - 1) // (2 * SPAN) * math.prod(operands.state_shape()) + _SPARE
        cells = operands.weight_hh.new_empty(size, dtype=options.accumulator_dtype())
        return Saved(cells.new_empty(0), cells, torch.empty_like(cells))

    def forward(
        self, operands: Operands, options: Options, results: Results, saved: Saved | None
    ) -> None:
        if saved is None:
            return self.kernels.forward(operands, options, results, None)
        saved.hiddens[-_SPARE:] = saved.cells[-_SPARE:] = 0
        kept, passing = _kept_states(operands, saved), _new_state(operands, saved)
        ends = [
            kept[index // 2] if index % 2 else passing
            for index in range((options.steps - 1) // SPAN)
        ]
        ends.append((results.h_n, results.c_n))
        forward_in_spans(self.kernels.forward, operands, options, results.output, SPAN, ends)

    def backward(
        self,
        operands: Operands,
        options: Options,
        saved: Saved,
        incoming: ResultGradients,
        gradients: Gradients,
    ) -> None:
        without_output = options._replace(return_sequences=False)

        def redo(span: slice, start: State | None, span_saved: Saved | None) -> State:
            end = _new_state(operands, saved)
            call = span_call(operands, without_output, span, start)
            self.kernels.forward(*call, Results(None, *end), span_saved)
            return end

        of_parameters = gradients[1:5]
        totals = [
            None if gradient is None else torch.zeros_like(gradient, dtype=saved.cells.dtype)
            for gradient in of_parameters
        ]
        kept = [None, *_kept_states(operands, saved)]
        spans = span_slices(options.steps, SPAN, options.reverse)
        of_end = incoming.h_n, incoming.c_n
        for index, span in reversed(list(enumerate(spans))):
            start = kept[index // 2]
            if index % 2:
                start = redo(spans[index - 1], start, None)
            call = span_call(operands, without_output, span, start)
            span_saved = self.kernels.allocate_saved(*call)
            redo(span, start, span_saved)
            of_start = gradients[5:] if start is None else _new_state(operands, saved)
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
