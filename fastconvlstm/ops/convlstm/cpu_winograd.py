"""Hands a call to the C++ kernels, which run the whole sequence in float32."""

import functools
import itertools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastconvlstm.ops.convlstm.cpu_gates import gate_arguments
from fastconvlstm.ops.convlstm.problem import (
    PADDING_MODES,
    Gradients,
    Operands,
    Options,
    ResultGradients,
    Results,
    Saved,
)
from fastconvlstm.ops.convlstm.recompute import forward_in_spans
from fastconvlstm.ops.extension import as_array, native

_kernels = native.convlstm

# Sequences that the kernels cannot use where they lie are copied, in inference this much at a time.
STAGING_FLOATS = 4 << 20


def allocate_saved(operands: Operands, options: Options) -> Saved:
    """One flat buffer: the gates and c, in the kernels' own order, and a few notes."""
    values = options.steps * math.prod(operands.state_shape()) * _kernels.saved_values
    size = values + _kernels.saved_notes
    new_empty = operands.weight_hh.new_empty
    return Saved(new_empty(size, dtype=torch.float32), new_empty(0), new_empty(0))


def forward(operands: Operands, options: Options, results: Results, saved: Saved | None) -> None:
    staged_floats = 0
    if saved is None and options.steps > 1:
        staged_floats = _staged_floats(operands.input) + _staged_floats(results.output)
    if staged_floats <= STAGING_FLOATS:
        run_forward(operands, options, results, saved)
        return
    length = max(options.steps * STAGING_FLOATS // staged_floats, 1)
    new_state = functools.partial(results.h_n.new_empty, results.h_n.shape, dtype=torch.float32)
    between = ((new_state(), new_state()) for _ in range((options.steps - 1) // length))
    ends = itertools.chain(between, [(results.h_n, results.c_n)])
    forward_in_spans(run_forward, operands, options, results.output, length, ends)


def run_forward(operands: Operands, options: Options, results: Results, saved: Saved | None) -> Any:
    """Returns the plan that the kernels chose, for tests and tuning."""
    staged = _in_float32(results)
    plan = _kernels.forward(
        *_describe(operands, options),
        (_flat(staged[0], 3), _flat(staged[1], 2), _flat(staged[2], 2)),
        saved and as_array(saved.gates),
        torch.get_num_threads(),
    )
    _copy_back(staged, results)
    return plan


def backward(
    operands: Operands,
    options: Options,
    saved: Saved,
    incoming: ResultGradients,
    gradients: Gradients,
) -> None:
    staged = _in_float32(gradients)
    input, weight_ih, weight_hh, bias, peephole, h_0, c_0 = staged
    if peephole is not None:
        batch, _, *map_size = operands.state_shape()
        peephole = peephole.new_empty(batch, len(peephole), *map_size)
    _kernels.backward(
        *_describe(operands, options),
        as_array(saved.gates),
        (_flat(incoming.output, 3), _flat(incoming.h_n, 2), _flat(incoming.c_n, 2)),
        (
            _flat(input, 3),
            _flat(weight_ih, 2),
            _flat(weight_hh, 2),
            as_array(bias),
            _flat(peephole, 2),
            _flat(h_0, 2),
            _flat(c_0, 2),
        ),
        torch.get_num_threads(),
    )
    if peephole is not None and gradients.peephole is not None:
        staged[4] = (
            peephole.sum(0) if gradients.peephole.dim() > 1 else peephole.flatten(2).sum((0, 2))
        )
    _copy_back(staged, gradients)


def _flat(tensor: Tensor | None, leading_axes: int) -> Any:
    """In float32, with the other axes merged: a view, for any buffer that the kernels fill."""
    if tensor is None:
        return None
    return as_array(tensor if tensor.dtype == torch.float32 else tensor.float(), leading_axes)


def _staged_floats(sequence: Tensor | None) -> int:
    if sequence is None:
        return 0
    sizes, strides = sequence.shape[4:], sequence.stride()[3:]
    merges = all(strides[axis] == size * strides[axis + 1] for axis, size in enumerate(sizes))
    return 0 if merges and sequence.dtype == torch.float32 else sequence.numel()


def _describe(operands: Operands, options: Options) -> tuple[Any, Any]:
    input, weight_ih, weight_hh, bias, peephole, h_0, c_0, mask = operands
    batch, _, *map_size = operands.state_shape()
    description = (
        options.steps,
        batch,
        map_size,
        weight_hh.shape[2:],
        *gate_arguments(options),
        PADDING_MODES.index(options.padding_mode),
        options.reverse,
        options.recompute,
    )
    per_position = (
        None
        if peephole is None
        else np.broadcast_to(_flat(peephole, 1), (len(peephole), math.prod(map_size)))
    )
    arrays = (
        _flat(input, 3),
        _flat(weight_ih, 2),
        _flat(weight_hh, 2),
        None if bias is None else as_array(bias.float()),
        per_position,
        _flat(h_0, 2),
        _flat(c_0, 2),
        None if mask is None else as_array(mask.view(torch.uint8)),
    )
    return description, arrays


def _in_float32(buffers: Iterable[Tensor | None]) -> list[Tensor | None]:
    return [
        buffer
        if buffer is None or buffer.dtype == torch.float32
        else buffer.new_empty(buffer.shape, dtype=torch.float32)
        for buffer in buffers
    ]


def _copy_back(staged: Iterable[Tensor | None], buffers: Iterable[Tensor | None]) -> None:
    for source, buffer in zip(staged, buffers, strict=True):
        if source is not buffer and source is not None and buffer is not None:
            buffer.copy_(source)
