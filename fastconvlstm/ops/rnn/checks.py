"""Checks that a call's tensors and options fit together."""

from itertools import permutations

import torch
from torch import Tensor

from fastconvlstm.ops.arguments import (
    FLOAT_DTYPES,
    check_choice,
    check_count,
    check_dtype,
    check_shape,
    check_tensor,
)
from fastconvlstm.ops.rnn.problem import ACTIVATIONS, PADDING_MODES, Operands, Options

_GATE_ORDERS = tuple("".join(order) for order in permutations("ifgo"))


def check_names(activation: str, gate_activation: str, padding_mode: str) -> None:
    check_choice("activation", activation, ACTIVATIONS)
    check_choice("gate_activation", gate_activation, ACTIVATIONS)
    check_choice("padding_mode", padding_mode, PADDING_MODES)


def check_weight_hh(weight_hh: Tensor) -> None:
    check_tensor("weight_hh", weight_hh)
    shape = weight_hh.shape
    if not 3 <= len(shape) <= 5 or shape[0] != 4 * shape[1] or weight_hh.numel() == 0:
        raise ValueError(
            "weight_hh: expected shape (4 * hidden_channels, hidden_channels, *kernel_size) "
            f"with 1 to 3 kernel axes and none empty, got {tuple(shape)}"
        )


def check_input(input: Tensor, weight_ih: Tensor | None, weight_hh: Tensor) -> None:
    gate_channels, _, *kernel_size = weight_hh.shape
    channels = gate_channels
    if weight_ih is not None:
        channels = max(weight_ih.shape[1], 1) if weight_ih.dim() > 1 else 1
        shape = (gate_channels, channels, *kernel_size)
        check_shape("weight_ih", weight_ih, shape, "4 * hidden_channels, in_channels, *kernel_size")
    if input.dim() != weight_hh.dim() + 1:
        raise ValueError(f"input: expected {weight_hh.dim() + 1} axes, got {input.dim()}")
    if input.shape[2] != channels:
        raise ValueError(f"input: expected {channels} channels, got {input.shape[2]}")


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
    input, weight_ih, weight_hh, bias, peephole, h_0, c_0, mask = operands
    check_names(options.activation, options.gate_activation, options.padding_mode)
    if options.gate_order not in _GATE_ORDERS:
        raise ValueError(f"gate_order: expected an order of 'ifgo', got {options.gate_order!r}")
    check_count("steps", options.steps)
    check_weight_hh(weight_hh)
    device = weight_hh.device
    for name, tensor in zip(Operands._fields, operands, strict=True):
        if tensor is not None:
            check_tensor(name, tensor, device)
            check_dtype(name, tensor, (torch.bool,) if name == "mask" else FLOAT_DTYPES)
    if options.dtype not in FLOAT_DTYPES or options.cell_dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"dtype: expected floating dtypes, got {options.dtype} and {options.cell_dtype}"
        )

    if input is not None:
        check_input(input, weight_ih, weight_hh)
        if input.shape[0] != options.steps:
            raise ValueError(f"steps: expected the input's {input.shape[0]}, got {options.steps}")
    elif h_0 is None and c_0 is None:
        raise ValueError("hx: expected a state to decode from, since input is None, got None")
    elif weight_ih is not None:
        raise ValueError("weight_ih: expected None, since input is None, got a tensor")
    state_shape = operands.state_shape()
    if len(state_shape) != weight_hh.dim():
        raise ValueError(f"hx: expected states with {weight_hh.dim()} axes, got {state_shape}")

    gate_channels, hidden_channels, *kernel_size = weight_hh.shape
    batch, _, *map_size = state_shape
    for size, kernel in zip(map_size, kernel_size, strict=True):
        check_margin(options.padding_mode, size, kernel // 2)
    for name, state in (("h_0", h_0), ("c_0", c_0)):
        if state is not None:
            shape = (batch, hidden_channels, *map_size)
            check_shape(name, state, shape, "batch, hidden_channels, *map")
    if bias is not None:
        check_shape("bias", bias, (gate_channels,), "4 * hidden_channels")
    if peephole is not None:
        shape = (3 * hidden_channels, *(map_size if peephole.dim() > 1 else ()))
        check_shape("peephole", peephole, shape, "3 * hidden_channels, and the map if per position")
    if mask is not None:
        check_shape("mask", mask, (options.steps, batch), "steps, batch")
