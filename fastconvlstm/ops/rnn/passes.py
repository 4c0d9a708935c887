"""The forward and backward passes: allocate the results, and have a back end fill them."""

import functools
import importlib
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from fastconvlstm.ops.arguments import check_choice
from fastconvlstm.ops.rnn.cells import CELLS
from fastconvlstm.ops.rnn.problem import (
    Backend,
    Gradients,
    Operands,
    Options,
    ResultGradients,
    Results,
    Saved,
)
from fastconvlstm.ops.rnn.recompute import Recomputing


@functools.cache
def _load_backend(name: str, recompute: bool) -> Backend:
    check_choice("backend", name, ("cpu", "triton"))
    # Imported on first use, since triton is slow to load and may be absent.
    kernels = cast(Backend, importlib.import_module(f"{__package__}.{name}"))
    return Recomputing(kernels) if recompute else kernels


def allocate_saved(operands: Operands, options: Options) -> Saved:
    return _load_backend(options.backend, options.recompute).allocate_saved(operands, options)


def _new_sequence(
    like: Tensor, shape: Sequence[int], batch_major: bool, dtype: torch.dtype
) -> Tensor:
    if not batch_major:
        return like.new_empty(*shape, dtype=dtype)
    # Not a transposed view, which autograd would forbid users to change in place.
    layout = (1, 0, *range(2, len(shape)))
    return torch.empty_permuted(shape, layout, dtype=dtype, device=like.device)


def allocate_results(operands: Operands, options: Options) -> Results:
    like, shape = operands.weight_hh, operands.state_shape(options)
    output = None
    if options.return_sequences:
        output = _new_sequence(like, (options.steps, *shape), options.batch_major, options.dtype)
    last = like.new_empty(*shape, dtype=options.state_dtype)
    if len(CELLS[options.cell].states) == 1:
        return Results(output, last)
    return Results(output, like.new_empty(*shape, dtype=options.dtype), last)


def allocate_gradients(operands: Operands, options: Options, wanted: Sequence[bool]) -> Gradients:
    input, *others = (
        tensor if is_wanted else None
        for tensor, is_wanted in zip(operands[:-1], wanted, strict=True)
    )
    if input is not None:
        input = _new_sequence(input, input.shape, options.batch_major, input.dtype)
    return Gradients(
        input, *(None if other is None else other.new_empty(*other.shape) for other in others)
    )


def forward(operands: Operands, options: Options, saved: Saved | None) -> Results:
    results = allocate_results(operands, options)
    if results.h_n.numel() > 0:
        kernels = _load_backend(options.backend, options.recompute)
        kernels.forward(operands, options, results, saved, None)
    return results


def backward(
    operands: Operands,
    options: Options,
    saved: Saved,
    incoming: ResultGradients,
    wanted: Sequence[bool],
) -> Gradients:
    gradients = allocate_gradients(operands, options, wanted)
    if operands.state_shape(options)[0] > 0:
        kernels = _load_backend(options.backend, options.recompute)
        kernels.backward(operands, options, saved, incoming, gradients, None)
    else:
        for gradient in gradients:
            if gradient is not None:
                gradient.zero_()
    return gradients
