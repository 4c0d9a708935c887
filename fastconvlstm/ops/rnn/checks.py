"""Checks that a call's tensors and options fit together."""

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
from fastconvlstm.ops.conv.checks import check_margin
from fastconvlstm.ops.conv.reference import PADDING_MODES
from fastconvlstm.ops.rnn.cells import CELLS, Cell
from fastconvlstm.ops.rnn.problem import ACTIVATIONS, Operands, Options


def check_names(activation: str, gate_activation: str, padding_mode: str) -> None:
    check_choice("activation", activation, ACTIVATIONS)
    check_choice("gate_activation", gate_activation, ACTIVATIONS)
    check_choice("padding_mode", padding_mode, PADDING_MODES)


def check_gate_order(gate_order: str, cell: Cell) -> None:
    if not isinstance(gate_order, str) or sorted(gate_order) != sorted(cell.gates):
        raise ValueError(f"gate_order: expected an order of {cell.gates!r}, got {gate_order!r}")


def check_weight_hh(weight_hh: Tensor, cell: Cell) -> None:
    check_tensor("weight_hh", weight_hh)
    shape, gates = weight_hh.shape, len(cell.gates)
    if not 3 <= len(shape) <= 5 or shape[0] != gates * shape[1] or weight_hh.numel() == 0:
        raise ValueError(
            f"weight_hh: expected shape ({gates} * hidden_channels, hidden_channels, *kernel_size) "
            f"with 1 to 3 kernel axes and none empty, got {tuple(shape)}"
        )


def operand_name(field: str, cell: Cell) -> str:
    """What users call a field of `Operands`."""
    return cell.parameter.name if field == "cell_parameter" and cell.parameter else field


def check_call(operands: Operands, options: Options) -> None:
    check_choice("cell", options.cell, CELLS)
    cell = CELLS[options.cell]
    check_names(options.activation, options.gate_activation, options.padding_mode)
    check_gate_order(options.gate_order, cell)
    check_count("steps", options.steps)
    check_weight_hh(operands.weight_hh, cell)
    for field, tensor in zip(Operands._fields, operands, strict=True):
        if tensor is not None:
            name = operand_name(field, cell)
            check_tensor(name, tensor, operands.weight_hh.device)
            check_dtype(name, tensor, (torch.bool,) if name == "mask" else FLOAT_DTYPES)
    if options.dtype not in FLOAT_DTYPES or options.state_dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"dtype: expected floating dtypes, got {options.dtype} and {options.state_dtype}"
        )
    _check_input(operands, options, cell)
    _check_geometry(operands, options)
    _check_state_shapes(operands, options, cell)


def _check_input(operands: Operands, options: Options, cell: Cell) -> None:
    input, weight_ih, weight_hh = operands[:3]
    if input is None:
        if operands.h_0 is None and operands.c_0 is None:
            raise ValueError("hx: expected a state to decode from, since input is None, got None")
        if weight_ih is not None:
            raise ValueError("weight_ih: expected None, since input is None, got a tensor")
        return
    gate_channels, _, *kernel_size = weight_hh.shape
    channels = gate_channels
    if weight_ih is not None:
        channels = max(weight_ih.shape[1], 1) if weight_ih.dim() > 1 else 1
        meaning = f"{len(cell.gates)} * hidden_channels, in_channels, *kernel_size"
        check_shape("weight_ih", weight_ih, (gate_channels, channels, *kernel_size), meaning)
    if input.dim() != weight_hh.dim() + 1:
        raise ValueError(f"input: expected {weight_hh.dim() + 1} axes, got {input.dim()}")
    if input.shape[2] != channels:
        raise ValueError(f"input: expected {channels} channels, got {input.shape[2]}")
    if input.shape[0] != options.steps:
        raise ValueError(f"steps: expected the input's {input.shape[0]}, got {options.steps}")


def _check_geometry(operands: Operands, options: Options) -> None:
    input, weight_ih = operands.input, operands.weight_ih
    axes = weight_ih.dim() - 2 if weight_ih is not None and options.has_geometry() else 0
    for name, least in (
        ("stride", 1),
        ("dilation", 1),
        ("padding_before", 0),
        ("padding_after", 0),
    ):
        values = getattr(options, name)
        if len(values) != axes:
            raise ValueError(f"{name}: expected {axes} ints, got {values!r}")
        for value in values:
            check_count(name, value, least)
    if input is None or weight_ih is None:
        return
    for axis in range(axes):
        before, after = options.padding_before[axis], options.padding_after[axis]
        size = input.shape[3 + axis]
        check_margin(options.padding_mode, size, before)
        check_margin(options.padding_mode, size, after)
        least = (weight_ih.shape[2 + axis] - 1) * options.dilation[axis] + 1 - before - after
        if size < least:
            raise ValueError(
                f"input: expected a map of at least {least} on axis {axis} for this kernel "
                f"size, padding and dilation, got {tuple(input.shape[3:])}"
            )


def _check_state_shapes(operands: Operands, options: Options, cell: Cell) -> None:
    """Checks everything whose shape follows from that of the states."""
    _, _, weight_hh, bias, parameter, h_0, c_0, mask = operands
    if c_0 is not None and "c" not in cell.states:
        raise ValueError(f"c_0: expected None for the cell {cell.name!r}, got a tensor")
    state_shape = operands.state_shape(options)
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
        check_shape("bias", bias, (gate_channels,), f"{len(cell.gates)} * hidden_channels")
    if parameter is not None:
        if cell.parameter is None:
            raise ValueError(f"cell_parameter: expected None for {cell.name!r}, got a tensor")
        name, width, may_vary = cell.parameter
        shape = (width * hidden_channels, *(map_size if may_vary and parameter.dim() > 1 else ()))
        meaning = f"{width} * hidden_channels" + ", and the map if per position" * may_vary
        check_shape(name, parameter, shape, meaning)
    if mask is not None:
        check_shape("mask", mask, (options.steps, batch), "steps, batch")
