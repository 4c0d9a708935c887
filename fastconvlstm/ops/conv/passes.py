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
    """Torch's rule: strides rise from the channels through the map to the batch."""
    sizes, strides = tensor.shape, tensor.stride()
    least = 1
    for axis in (1, *range(len(sizes) - 1, 1, -1)):
        if strides[axis] < least:
            return False
        least = strides[axis] * sizes[axis]
    return strides[0] >= least and least != strides[1]


def new_map(like: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    if not channels_last:
        return like.new_empty(shape)
    layout = (0, *range(2, len(shape)), 1)
    return torch.empty_permuted(shape, layout, dtype=like.dtype, device=like.device)


def allocate_results(operands: Operands, options: Options) -> Results:
    input, weight, _ = operands
    # Torch's circular padding makes a contiguous copy, and a single volume often goes that way too.
    may_be_last = input.dim() == 4 or (input.dim() == 5 and input.shape[0] > 1)
    input_is_last = may_be_last and options.padding_mode != "circular" and is_channels_last(input)
    channels_last = input_is_last or (may_be_last and is_channels_last(weight))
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


def backward_to_factors(
    operands: Operands,
    options: Options,
    saved: Nothing,
    incoming: Results,
    gradients: Gradients,
    slot: Slot | None,
) -> tuple[Tensor, Tensor]:
    if gradients.input is not None or gradients.bias is not None:
        backward(operands, options, saved, incoming, gradients, slot)
    return operands.input, incoming.output


def fill_weight_gradient(
    options: Options, factors: Sequence[Tensor], gradients: Sequence[Tensor]
) -> None:
    """The factors are the input and the output's gradient. The weight's values play no part."""
    (input, grad_output), (gradient,) = factors, gradients
    operands = Operands(input, gradient.new_zeros(()).expand_as(gradient), None)
    wanted = Gradients(None, gradient, None)
    backward(operands, options, Nothing(), Results(grad_output), wanted, None)


def _required_kernels() -> Backend:
    if (kernels := load_kernels()) is None:
        raise ImportError("backend 'cpu' needs fastconvlstm's C++ extension, which was not built")
    return kernels


def _dense(frames: Tensor) -> Tensor:
    if frames.is_contiguous() or frames.stride(1) != 1:
        return frames.contiguous()
    return frames.movedim(1, -1).contiguous().movedim(-1, 1)


def _with_dense_input(operands: Operands) -> Operands:
    return Operands(_dense(operands.input), operands.weight, operands.bias)
