"""Hands a call to the C++ kernels, which run the whole sequence in float32."""

import math
from typing import Any, TypeVar

import torch
from torch import Tensor

from fastconvlstm.ops.conv.cpu_routes import kept_weights, publish
from fastconvlstm.ops.extension import native
from fastconvlstm.ops.rnn.cells import CELLS
from fastconvlstm.ops.rnn.cpu_gates import converted
from fastconvlstm.ops.rnn.problem import (
    Cache,
    Gradients,
    Operands,
    Options,
    ResultGradients,
    Results,
    Saved,
)
from fastconvlstm.ops.rnn.spans import forward_in_spans
from fastconvlstm.ops.routes import is_explaining

_SOURCES = ("the state", "the input")
_Buffers = TypeVar("_Buffers", Results, Gradients)

# Sequences that the kernels cannot use where they lie are copied, in inference this much at a time.
STAGING_FLOATS = 4 << 20


def allocate_saved(operands: Operands, options: Options) -> Saved:
    """One flat buffer: what the cell saves, in the kernels' own order, and a few notes."""
    maps = options.steps * len(CELLS[options.cell].saves)
    size = maps * math.prod(operands.state_shape(options)) + native.rnn.note_floats
    new_empty = operands.weight_hh.new_empty
    return Saved(new_empty(size, dtype=torch.float32), new_empty(0), new_empty(0))


def forward(
    operands: Operands, options: Options, results: Results, saved: Saved | None, cache: Cache
) -> None:
    staged_floats = 0
    if saved is None and options.steps > 1:
        staged_floats = _staged_floats(operands.input) + _staged_floats(results.output)
    if staged_floats <= STAGING_FLOATS:
        _run_forward(operands, options, results, saved, cache)
        return
    length = max(options.steps * STAGING_FLOATS // staged_floats, 1)
    forward_in_spans(
        _run_forward, operands, options, results, {} if cache is None else cache, length
    )


def _run_forward(
    operands: Operands, options: Options, results: Results, saved: Saved | None, cache: Cache
) -> None:
    staged, kept = _in_float32(results), kept_weights(cache)
    report = native.rnn.forward(
        converted(options),
        operands,
        staged,
        saved and saved.gates,
        kept,
        torch.get_num_threads(),
        is_explaining(),
    )
    _copy_back(staged, results)
    if report:
        publish(report, options.op_name(), "forward", operands.weight_hh.dim() - 2, _SOURCES)


def backward(
    operands: Operands,
    options: Options,
    saved: Saved,
    incoming: ResultGradients,
    gradients: Gradients,
    cache: Cache,
    grad_sums: Tensor | None = None,
    second_input: Tensor | None = None,
) -> None:
    """The last two, if given, receive the factors that `deferral` describes."""
    staged, parameter = _in_float32(gradients), gradients.cell_parameter
    per_sample = None
    if parameter is not None and parameter.dim() > 1:  # Threads would race to add these up.
        batch = operands.state_shape(options)[0]
        per_sample = parameter.new_empty(batch, *parameter.shape, dtype=torch.float32)
        staged = staged._replace(cell_parameter=per_sample)
    call = converted(options), operands, saved.gates, incoming, staged, kept_weights(cache)
    report = native.rnn.backward(
        *call, torch.get_num_threads(), is_explaining(), grad_sums, second_input
    )
    if per_sample is not None:
        staged = staged._replace(cell_parameter=per_sample.sum(0))
    _copy_back(staged, gradients)
    if report:
        publish(report, options.op_name(), "backward", operands.weight_hh.dim() - 2, _SOURCES)


def _staged_floats(sequence: Tensor | None) -> int:
    if sequence is None:
        return 0
    sizes, strides = sequence.shape[4:], sequence.stride()[3:]
    merges = all(strides[axis] == size * strides[axis + 1] for axis, size in enumerate(sizes))
    return 0 if merges and sequence.dtype == torch.float32 else sequence.numel()


def _in_float32(buffers: _Buffers) -> _Buffers:
    """Gives `buffers` itself if all of them are."""
    staged = buffers
    for index, buffer in enumerate(buffers):
        if buffer is not None and buffer.dtype is not torch.float32:
            wide: Any = buffer.new_empty(buffer.shape, dtype=torch.float32)
            staged = staged._replace(**{buffers._fields[index]: wide})
    return staged


def _copy_back(staged: _Buffers, buffers: _Buffers) -> None:
    if staged is not buffers:
        for source, buffer in zip(staged, buffers, strict=True):
            if source is not buffer and source is not None and buffer is not None:
                buffer.copy_(source)
