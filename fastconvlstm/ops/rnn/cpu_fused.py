"""Hands a call to the C++ kernels, which run the whole sequence in float32."""

import functools
import math
from typing import Any, TypeVar

import torch
from torch import Tensor

from fastconvlstm.ops.extension import native
from fastconvlstm.ops.rnn.cpu_gates import gate_arguments
from fastconvlstm.ops.rnn.problem import (
    PADDING_MODES,
    Cache,
    Gradients,
    Operands,
    Options,
    ResultGradients,
    Results,
    Saved,
)
from fastconvlstm.ops.rnn.spans import forward_in_spans

_kernels = native.convlstm
_Buffers = TypeVar("_Buffers", Results, Gradients)

# Sequences that the kernels cannot use where they lie are copied, in inference this much at a time.
STAGING_FLOATS = 4 << 20


def allocate_saved(operands: Operands, options: Options) -> Saved:
    """One flat buffer: the gates and c, in the kernels' own order, and a few notes."""
    values = options.steps * math.prod(operands.state_shape(options)) * _kernels.saved_values
    size = values + _kernels.saved_notes
    new_empty = operands.weight_hh.new_empty
    return Saved(new_empty(size, dtype=torch.float32), new_empty(0), new_empty(0))


def forward(
    operands: Operands, options: Options, results: Results, saved: Saved | None, cache: Cache
) -> None:
    staged_floats = 0
    if saved is None and options.steps > 1:
        staged_floats = _staged_floats(operands.input) + _staged_floats(results.output)
    if staged_floats <= STAGING_FLOATS:
        run_forward(operands, options, results, saved, cache)
        return
    length = max(options.steps * STAGING_FLOATS // staged_floats, 1)
    forward_in_spans(run_forward, operands, options, results, cache, length)


def run_forward(
    operands: Operands, options: Options, results: Results, saved: Saved | None, cache: Cache = None
) -> Any:
    """Returns the plan that the kernels chose, for tests and tuning."""
    staged = _in_float32(results)
    plan = _kernels.forward(
        _describe(options), operands, staged, saved and saved.gates, torch.get_num_threads()
    )
    _copy_back(staged, results)
    return plan


def backward(
    operands: Operands,
    options: Options,
    saved: Saved,
    incoming: ResultGradients,
    gradients: Gradients,
    cache: Cache,
) -> None:
    staged, peephole = _in_float32(gradients), gradients.cell_parameter
    if peephole is not None:  # The kernels leave it to us to sum over samples and positions.
        batch, _, *map_size = operands.state_shape(options)
        unsummed = peephole.new_empty(batch, len(peephole), *map_size, dtype=torch.float32)
        staged = staged._replace(cell_parameter=unsummed)
    _kernels.backward(
        _describe(options), operands, saved.gates, incoming, staged, torch.get_num_threads()
    )
    if peephole is not None:
        total = unsummed.sum(0) if peephole.dim() > 1 else unsummed.flatten(2).sum((0, 2))
        staged = staged._replace(cell_parameter=total)
    _copy_back(staged, gradients)


def _staged_floats(sequence: Tensor | None) -> int:
    if sequence is None:
        return 0
    sizes, strides = sequence.shape[4:], sequence.stride()[3:]
    merges = all(strides[axis] == size * strides[axis + 1] for axis, size in enumerate(sizes))
    return 0 if merges and sequence.dtype == torch.float32 else sequence.numel()


@functools.lru_cache(maxsize=256)
def _describe(options: Options) -> tuple[Any, ...]:
    padding_mode = PADDING_MODES.index(options.padding_mode)
    return options.steps, *gate_arguments(options), padding_mode, options.reverse, options.recompute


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
