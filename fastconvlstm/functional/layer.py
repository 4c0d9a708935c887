"""Runs one layer in one direction: resolves the back end and the dtypes, and picks the route."""

from typing import NamedTuple

import torch

from fastconvlstm.functional.geometry import Geometry, with_geometry
from fastconvlstm.ops.arguments import FLOAT_DTYPES, check_dtype, check_tensor
from fastconvlstm.ops.backends import choose_backend, may_skip_dispatcher
from fastconvlstm.ops.rnn import op
from fastconvlstm.ops.rnn.cells import LSTM
from fastconvlstm.ops.rnn.checks import check_call, operand_name
from fastconvlstm.ops.rnn.problem import Operands, Options, Results
from fastconvlstm.ops.rnn.route import choose_route

_AUTOCAST_DTYPES = (torch.float32, torch.float16, torch.bfloat16)

# Resolving and checking a call take longer than a small step does, so the outcome is kept.
_MOST_REMEMBERED = 1024
_remembered: dict[object, Options] = {}


class Settings(NamedTuple):
    """The `Options` that the user chooses."""

    activation: str
    gate_activation: str
    gate_order: str
    padding_mode: str
    geometry: Geometry | None
    reverse: bool = False
    return_sequences: bool = False
    batch_major: bool = False
    recompute: bool = False
    keeps_cell_wide: bool = False  # c_n is not rounded, since a further call carries on from it.


def run_layer(operands: Operands, steps: int, settings: Settings) -> Results:
    if not may_skip_dispatcher(operands):
        return op.conv_rnn(operands, resolve_options(operands, steps, settings))

    device = operands.weight_hh.device
    try:
        signature: object = (
            steps,
            settings,
            choose_backend(device),
            _autocast_dtype(device),
            *[
                None if each is None else (each.shape, each.dtype, each.device, each.layout)
                for each in operands
            ],
        )
        options = _remembered.get(signature)
    except (RuntimeError, TypeError):  # A nested tensor has no shape, and a list has no hash.
        return op.conv_rnn(operands, resolve_options(operands, steps, settings))
    if options is None:
        options = resolve_options(operands, steps, settings)
        check_call(operands, options)
        options = choose_route(options)
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        _remembered[signature] = options
    return op.run_directly(operands, options)


def resolve_options(operands: Operands, steps: int, settings: Settings) -> Options:
    weight_hh, c_0 = operands.weight_hh, operands.c_0
    check_dtype("weight_hh", weight_hh, FLOAT_DTYPES)
    dtype = weight_hh.dtype
    autocast_dtype = None if dtype == torch.float64 else _autocast_dtype(weight_hh.device)
    for field, tensor in zip(Operands._fields, operands[:-1], strict=False):
        name = operand_name(field, LSTM)
        if tensor is None:
            continue
        check_tensor(name, tensor)
        is_wide_cell = name == "c_0" and tensor.dtype == torch.float32 and dtype != torch.float64
        if autocast_dtype is not None:
            check_dtype(name, tensor, _AUTOCAST_DTYPES)
        elif tensor.dtype != dtype and not is_wide_cell:
            raise TypeError(f"{name}: expected the weights' dtype {dtype}, got {tensor.dtype}")
    if autocast_dtype is not None:
        dtype, state_dtype = autocast_dtype, torch.float32
    else:
        state_dtype = dtype if c_0 is None else c_0.dtype
    shared = {name: getattr(settings, name) for name in Settings._fields if name in Options._fields}
    options = Options(choose_backend(weight_hh.device), steps, dtype, state_dtype, **shared)
    input, geometry = operands.input, settings.geometry
    if geometry is not None and input is not None and operands.weight_ih is not None:
        options = with_geometry(options, geometry, input.shape[3:], weight_hh.shape[2:])
    if settings.keeps_cell_wide:
        return options._replace(state_dtype=options.accumulator_dtype())
    return options


def _autocast_dtype(device: torch.device) -> torch.dtype | None:
    kind = device.type
    is_enabled = kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_enabled else None
