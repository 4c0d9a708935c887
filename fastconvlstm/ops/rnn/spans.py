"""Runs a call a few steps at a time. A span is such a stretch of consecutive steps."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from torch import Tensor

from fastconvlstm.ops.rnn.cells import CELLS, States
from fastconvlstm.ops.rnn.problem import Cache, Operands, Options, Results

_Optional = TypeVar("_Optional", Tensor, Tensor | None)


def span_slices(steps: int, length: int, reverse: bool) -> list[slice]:
    """Cuts the time axis into spans, listed in the order in which they run."""
    spans = [slice(start, min(start + length, steps)) for start in range(0, steps, length)]
    return spans[::-1] if reverse else spans


def cut(sequence: _Optional, span: slice) -> _Optional:
    return None if sequence is None else sequence[span]


def new_states(operands: Operands, options: Options) -> States:
    """Buffers that carry the states from one span to the next, without rounding them."""
    shape, dtype = operands.state_shape(options), options.accumulator_dtype()
    like = operands.weight_hh
    return tuple(like.new_empty(shape, dtype=dtype) for _ in CELLS[options.cell].states)


def span_call(
    operands: Operands, options: Options, span: slice, states: Sequence[Tensor] | None
) -> tuple[Operands, Options]:
    """The part of a call that covers `span`, from `states` or else from the call's own."""
    part = operands._replace(input=cut(operands.input, span), mask=cut(operands.mask, span))
    if states is not None:
        part = part._replace(**dict(zip(("h_0", "c_0"), states, strict=False)))
    return part, options._replace(steps=span.stop - span.start)


def forward_in_spans(
    forward: Callable[[Operands, Options, Results, None, Cache], object],
    operands: Operands,
    options: Options,
    results: Results,
    cache: Cache,
    length: int,
    between: Iterable[States] = (),
) -> None:
    """Fills `results`, `length` steps at a time.

    Each span but the last leaves its states in the next buffers of `between`, or else in new ones.
    """
    *spans, last = span_slices(options.steps, length, options.reverse)
    start, ends = None, iter(between)
    for span in spans:
        end = next(ends, None) or new_states(operands, options)
        part = Results(cut(results.output, span), *end)
        forward(*span_call(operands, options, span, start), part, None, cache)
        start = end
    part = results._replace(output=cut(results.output, last))
    forward(*span_call(operands, options, last, start), part, None, cache)
