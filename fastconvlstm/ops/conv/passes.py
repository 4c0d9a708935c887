"""Allocates a convolution's results, in the layout of torch's, and has the kernels fill them."""

import functools
import importlib
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from fastconvlstm.ops.conv.problem import Backend, Gradients, Operands, Options, Results
from fastconvlstm.ops.definition import Nothing
from fastconvlstm.ops.extension import native
from fastconvlstm.ops.weight_cache import Slot


@functools.cache
def load_kernels() -> Backend | None:
    """None if the package was installed without its extension."""
    if native is None:
        return None
    return cast(Backend, importlib.import_module(f"{__package__}.cpu"))


def is_channels_last(tensor: Tensor) -> bool:
    _, channel_stride, *map_strides = tensor.stride()
    return channel_stride == 1 and any(stride > 1 for stride in map_strides)


def new_map(like: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    if not channels_last:
        return like.new_empty(shape)
    layout = (0, *range(2, len(shape)), 1)
    return torch.empty_permuted(shape, layout, dtype=like.dtype, device=like.device)


def allocate_results(operands: Operands, options: Options) -> Results:
    input, weight, _ = operands
    channels_last = input.dim() > 3 and (is_channels_last(input) or is_channels_last(weight))
    return Results(new_map(input, options.output_shape(operands), channels_last))


def allocate_gradients(operands: Operands, options: Options, wanted: Sequence[bool]) -> Gradients:
    input, weight, bias = operands
    return Gradients(
        new_map(input, input.shape, is_channels_last(input)) if wanted[0] else None,
        weight.new_empty(weight.shape) if wanted[1] else None,
        bias.new_empty(bias.shape) if wanted[2] and bias is not None else None,
    )


def forward(
    operands: Operands, options: Options, results: Results, saved: Nothing | None, slot: Slot | None
) -> None:
    if results.output.numel() > 0:
        _required_kernels().forward(_with_dense_input(operands), options, results.output, slot)


def backward(
    operands: Operands,
    options: Options,
    saved: Nothing,
    incoming: Results,
    gradients: Gradients,
    slot: Slot | None,
) -> None:
    if incoming.output is not None and incoming.output.numel() > 0:
        operands, grad_output = _with_dense_input(operands), _dense(incoming.output)
        _required_kernels().backward(operands, options, grad_output, gradients, slot)
        return
    for gradient in gradients:
        if gradient is not None:
            gradient.zero_()


def _required_kernels() -> Backend:
    if (kernels := load_kernels()) is None:
        raise ImportError("backend 'cpu' needs fastconvlstm's C++ extension, which was not built")
    return kernels


def _dense(frames: Tensor) -> Tensor:
    if frames.is_contiguous() or not is_channels_last(frames):
        return frames.contiguous()
    return frames.movedim(1, -1).contiguous().movedim(-1, 1)


def _with_dense_input(operands: Operands) -> Operands:
    return Operands(_dense(operands.input), operands.weight, operands.bias)
