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
    Cache,
    Gradients,
    Operands,
    Options,
    ResultGradients,
    Results,
    Saved,
)
from fastconvlstm.ops.rnn.recompute import Recomputing

_Order = tuple[int, ...] | None  # A tensor's axes in memory, outermost first. None is the usual.


@functools.cache
def _load_backend(name: str, recompute: bool) -> Backend:
    check_choice("backend", name, ("cpu", "triton"))
    # Imported on first use, since triton is slow to load and may be absent.
    kernels = cast(Backend, importlib.import_module(f"{__package__}.{name}"))
    return Recomputing(kernels) if recompute else kernels


def allocate_saved(operands: Operands, options: Options) -> Saved:
    return _load_backend(options.backend, options.recompute).allocate_saved(operands, options)


def is_channels_last(operands: Operands, options: Options) -> bool:
    """The GPU kernels work channels-last. Like torch's convolutions, they keep that layout."""
    if options.backend != "triton":
        return False
    maps = operands.h_0 if operands.input is None else operands.input
    axis = 1 - operands.weight_hh.dim()
    return maps is not None and maps.stride(axis) == 1 and maps.stride(-1) != 1


def _new_maps(like: Tensor, shape: Sequence[int], dtype: torch.dtype, order: _Order) -> Tensor:
    if order is None:
        return like.new_empty(*shape, dtype=dtype)
    # Not a permuted view, which autograd would forbid users to change in place.
    return torch.empty_permuted(shape, order, dtype=dtype, device=like.device)


def _memory_orders(operands: Operands, options: Options) -> tuple[_Order, _Order]:
    """Those of a sequence and of a state."""
    if not options.batch_major and options.backend != "triton":
        return None, None
    axes, leading = operands.weight_hh.dim(), (1, 0) if options.batch_major else (0, 1)
    if is_channels_last(operands, options):
        return (*leading, *range(3, axes + 1), 2), (0, *range(2, axes), 1)
    return (*leading, *range(2, axes + 1)) if options.batch_major else None, None


def allocate_results(operands: Operands, options: Options) -> Results:
    of_sequence, of_state = _memory_orders(operands, options)
    like, h_0, state_dtype = operands.weight_hh, operands.h_0, options.state_dtype
    # `empty_like` takes half the time of any other way to allocate, which a small step notices.
    if h_0 is not None and of_state is None and h_0.dtype is state_dtype:
        last = torch.empty_like(h_0, memory_format=torch.contiguous_format)
    else:
        last = _new_maps(like, operands.state_shape(options), state_dtype, of_state)
    output = None
    if options.return_sequences:
        output = _new_maps(like, (options.steps, *last.shape), options.dtype, of_sequence)
    if len(CELLS[options.cell].states) == 1:
        return Results(output, last)
    return Results(output, torch.empty_like(last, dtype=options.dtype), last)


def allocate_gradients(operands: Operands, options: Options, wanted: Sequence[bool]) -> Gradients:
    of_sequence, of_state = _memory_orders(operands, options)
    orders = (of_sequence, None, None, None, None, of_state, of_state)
    gradients: list[Tensor | None] = []
    for operand, order, is_wanted in zip(operands, orders, wanted, strict=False):
        if not is_wanted or operand is None:
            gradients.append(None)
        elif order is None:
            gradients.append(torch.empty_like(operand, memory_format=torch.contiguous_format))
        else:
            gradients.append(_new_maps(operand, operand.shape, operand.dtype, order))
    return Gradients(*gradients)


def fill_results(
    operands: Operands, options: Options, results: Results, saved: Saved | None, cache: Cache
) -> None:
    if results.h_n.numel() > 0:
        kernels = _load_backend(options.backend, options.recompute)
        kernels.forward(operands, options, results, saved, cache)


def fill_gradients(
    operands: Operands,
    options: Options,
    saved: Saved,
    incoming: ResultGradients,
    gradients: Gradients,
    cache: Cache,
) -> None:
    if operands.state_shape(options)[0] > 0:
        kernels = _load_backend(options.backend, options.recompute)
        kernels.backward(operands, options, saved, incoming, gradients, cache)
        return
    for gradient in gradients:
        if gradient is not None:
            gradient.zero_()


def forward(operands: Operands, options: Options, saved: Saved | None) -> Results:
    """One bare pass, with no checks and no autograd, for tuning and tests. So is `backward`."""
    results = allocate_results(operands, options)
    fill_results(operands, options, results, saved, None)
    return results


def backward(
    operands: Operands,
    options: Options,
    saved: Saved,
    incoming: ResultGradients,
    wanted: Sequence[bool],
) -> Gradients:
    gradients = allocate_gradients(operands, options, wanted)
    fill_gradients(operands, options, saved, incoming, gradients, None)
    return gradients
