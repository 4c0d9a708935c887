"""Runs one layer in one direction: turns the user's settings into the op's options."""

from typing import NamedTuple

import torch

from fastconvlstm.functional.geometry import Geometry, with_geometry
from fastconvlstm.ops.arguments import FLOAT_DTYPES, check_dtype, check_tensor
from fastconvlstm.ops.backends import choose_backend
from fastconvlstm.ops.direct import may_skip_dispatcher
from fastconvlstm.ops.rnn.cells import CELLS
from fastconvlstm.ops.rnn.checks import check_call, operand_name
from fastconvlstm.ops.rnn.op import conv_rnn
from fastconvlstm.ops.rnn.problem import Gradients, Operands, Options, Results

_AUTOCAST_DTYPES = (torch.float32, torch.float16, torch.bfloat16)

# Resolving and checking a call take longer than a small step does, so the outcome is kept.
_MOST_REMEMBERED = 1024
_remembered: dict[object, Options] = {}


class Settings(NamedTuple):
    """What the user chooses. Fields that `Options` also has are passed on by name."""

    cell: str
    gate_order: str
    activation: str = "tanh"
    gate_activation: str = "sigmoid"
    padding_mode: str = "zeros"
    geometry: Geometry | None = None
    reverse: bool = False
    return_sequences: bool = False
    batch_major: bool = False
    recompute: bool = False
    keeps_state_wide: bool = False  # The last state is not rounded, as a call carries on from it.


_PASSED_ON = tuple(name for name in Settings._fields if name in Options._fields)


def run_layer(operands: Operands, steps: int, settings: Settings) -> Results:
    if not may_skip_dispatcher(operands):
        return conv_rnn(operands, resolve_options(operands, steps, settings))

    weight_hh = operands.weight_hh
    parts: list[object] = [
        steps,
        settings,
        choose_backend(weight_hh.device),
        _autocast_dtype(weight_hh),
    ]
    try:
        for each in operands:
            if each is None:
                parts.append(None)
            else:
                parts += each.shape, each.dtype, each.is_cpu or each.device
        signature = tuple(parts)
        options = _remembered.get(signature)
    except (RuntimeError, TypeError):  # A nested tensor has no shape, and a list has no hash.
        return conv_rnn(operands, resolve_options(operands, steps, settings))
    if options is None:
        options = resolve_options(operands, steps, settings)
        check_call(operands, options)
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        _remembered[signature] = options
    return conv_rnn.run_directly(operands, options)


def resolve_options(operands: Operands, steps: int, settings: Settings) -> Options:
    input, weight_ih, weight_hh = operands[:3]
    dtype, state_dtype = _resolve_dtypes(operands, settings)
    passed_on = {name: getattr(settings, name) for name in _PASSED_ON}
    options = Options(choose_backend(weight_hh.device), steps, dtype, state_dtype, **passed_on)
    if settings.keeps_state_wide:
        options = options._replace(state_dtype=options.accumulator_dtype())
    if settings.geometry is not None and input is not None and weight_ih is not None:
        options = with_geometry(options, settings.geometry, input.shape[3:], weight_hh.shape[2:])
    return options


def _resolve_dtypes(operands: Operands, settings: Settings) -> tuple[torch.dtype, torch.dtype]:
    """Checks the operands' dtypes, and gives those of the products and of the last state."""
    cell, weight_hh = CELLS[settings.cell], operands.weight_hh
    check_dtype("weight_hh", weight_hh, FLOAT_DTYPES)
    dtype = state_dtype = weight_hh.dtype
    autocast_dtype = None if dtype == torch.float64 else _autocast_dtype(weight_hh)
    for field, tensor in zip(Gradients._fields, operands, strict=False):
        if tensor is None:
            continue
        name = operand_name(field, cell)
        check_tensor(name, tensor)
        may_be_wide = name == f"{cell.states[-1]}_0" and dtype != torch.float64
        if autocast_dtype is not None:
            check_dtype(name, tensor, _AUTOCAST_DTYPES)
        elif may_be_wide and tensor.dtype == torch.float32:
            state_dtype = torch.float32
        elif tensor.dtype != dtype:
            raise TypeError(f"{name}: expected the weights' dtype {dtype}, got {tensor.dtype}")
    return (dtype, state_dtype) if autocast_dtype is None else (autocast_dtype, torch.float32)


def _autocast_dtype(weight: torch.Tensor) -> torch.dtype | None:
    kind = "cpu" if weight.is_cpu else weight.device.type  # The first is much quicker.
    is_enabled = kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_enabled else None
