"""Trades time for memory: keeps the states every few steps, and redoes the steps between."""

import math

import torch

from fastconvlstm.ops.rnn.cells import CELLS, States
from fastconvlstm.ops.rnn.problem import (
    Backend,
    Cache,
    Gradients,
    Operands,
    Options,
    ResultGradients,
    Results,
    Saved,
)
from fastconvlstm.ops.rnn.spans import cut, forward_in_spans, new_states, span_call, span_slices

# The states before every other span are kept. For an LSTM those take T / SPAN maps, and what one
# span saves takes 5 SPAN, which balance at T = 80. A constant keeps compiled shapes simple.
SPAN = 4
_SPARE = 2  # Values after the kept states, since torch.compile specialises on sizes of 0 and 1.
_PARAMETERS = ("weight_ih", "weight_hh", "bias", "cell_parameter")


def _kept_states(operands: Operands, options: Options, saved: Saved) -> list[States]:
    shape = (len(CELLS[options.cell].states), *operands.state_shape(options))
    return [states.unbind() for states in saved.hiddens[:-_SPARE].view(-1, *shape)]


class Recomputing:
    """A back end that runs another one span by span. `Saved.hiddens` holds the kept states."""

    def __init__(self, kernels: Backend) -> None:
        self.kernels = kernels

    def allocate_saved(self, operands: Operands, options: Options) -> Saved:
        maps = (options.steps - 1) // (2 * SPAN) * len(CELLS[options.cell].states)
        size = maps * math.prod(operands.state_shape(options)) + _SPARE
        kept = operands.weight_hh.new_empty(size, dtype=options.accumulator_dtype())
        return Saved(kept.new_empty(0), kept.new_empty(0), kept)

    def forward(
        self,
        operands: Operands,
        options: Options,
        results: Results,
        saved: Saved | None,
        cache: Cache,
    ) -> None:
        if saved is None:
            return self.kernels.forward(operands, options, results, None, cache)
        saved.hiddens[-_SPARE:] = 0
        passing = new_states(operands, options)
        kept = _kept_states(operands, options, saved)
        between = [states for each in kept for states in (passing, each)] + [passing]
        forward_in_spans(self.kernels.forward, operands, options, results, cache, SPAN, between)

    def backward(
        self,
        operands: Operands,
        options: Options,
        saved: Saved,
        incoming: ResultGradients,
        gradients: Gradients,
        cache: Cache,
    ) -> None:
        without_output = options._replace(return_sequences=False)

        def redo(span: slice, start: States | None, span_saved: Saved | None) -> States:
            end = new_states(operands, options)
            call = span_call(operands, without_output, span, start)
            self.kernels.forward(*call, Results(None, *end), span_saved, cache)
            return end

        totals = [
            (gradient, torch.zeros_like(gradient, dtype=options.accumulator_dtype()))
            for gradient in (getattr(gradients, name) for name in _PARAMETERS)
            if gradient is not None
        ]
        kept = [None, *_kept_states(operands, options, saved)]
        spans = span_slices(options.steps, SPAN, options.reverse)
        for index, span in reversed(list(enumerate(spans))):
            start = kept[index // 2]
            if index % 2:
                start = redo(spans[index - 1], start, None)
            call = span_call(operands, without_output, span, start)
            span_saved = self.kernels.allocate_saved(*call)
            redo(span, start, span_saved)
            found = gradients._replace(input=cut(gradients.input, span))
            if start is not None:
                h_0, c_0, *_ = (*new_states(operands, options), None)
                found = found._replace(h_0=h_0, c_0=c_0)
            of_end = incoming._replace(output=cut(incoming.output, span))
            self.kernels.backward(*call, span_saved, of_end, found, cache)
            del span_saved  # Or two spans' worth would be alive at once.
            incoming = incoming._replace(h_n=found.h_0, c_n=found.c_0)
            for gradient, total in totals:
                total += gradient
        for gradient, total in totals:
            gradient.copy_(total)
