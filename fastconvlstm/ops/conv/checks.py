"""Checks that a convolution's tensors and options fit together."""

import torch

from fastconvlstm.ops.arguments import (
    check_choice,
    check_count,
    check_dtype,
    check_shape,
    check_tensor,
)
from fastconvlstm.ops.conv.problem import Operands, Options
from fastconvlstm.ops.conv.reference import PADDING_MODES


def check_margin(padding_mode: str, map_size: int, margin: int) -> None:
    least = 1
    if padding_mode in ("reflect", "circular"):
        least = max(margin + (padding_mode == "reflect"), 1)
    if map_size < least:
        raise ValueError(
            f"input: expected a map of at least {least} on each axis for a padding of {margin} "
            f"with padding_mode={padding_mode!r}, got {map_size}"
        )


def check_call(operands: Operands, options: Options) -> None:
    input, weight, bias = operands
    check_choice("backend", options.backend, ("cpu", "reference"))
    check_choice("padding_mode", options.padding_mode, PADDING_MODES)
    check_tensor("weight", weight)
    for name, tensor in zip(Operands._fields, operands, strict=True):
        if tensor is not None:
            check_tensor(name, tensor, weight.device)
            check_dtype(name, tensor, (torch.float32,))
    if not 3 <= weight.dim() <= 5 or weight.numel() == 0:
        raise ValueError(
            "weight: expected shape (out_channels, in_channels, *kernel_size) with 1 to 3 kernel "
            f"axes and none empty, got {tuple(weight.shape)}"
        )
    if input.dim() != weight.dim() or input.shape[1] != weight.shape[1]:
        raise ValueError(
            f"input: expected {weight.dim()} axes and {weight.shape[1]} channels, "
            f"got shape {tuple(input.shape)}"
        )
    if bias is not None:
        check_shape("bias", bias, (weight.shape[0],), "out_channels")

    axes = weight.dim() - 2
    for name in ("stride", "dilation", "padding_before", "padding_after"):
        values = getattr(options, name)
        if len(values) != axes:
            raise ValueError(f"{name}: expected {axes} ints, got {values}")
        for value in values:
            check_count(name, value, 0 if name.startswith("padding") else 1)
    for axis, size in enumerate(options.output_shape(operands)[2:]):
        for margins in (options.padding_before, options.padding_after):
            check_margin(options.padding_mode, input.shape[2 + axis], margins[axis])
        if size < 1:
            raise ValueError(
                "input: expected a padded map that holds the dilated kernel of size "
                f"{tuple(weight.shape[2:])}, got {tuple(input.shape[2:])}"
            )
