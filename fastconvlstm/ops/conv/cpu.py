"""Hands a convolution to the C++ engine."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from fastconvlstm.ops.conv.cpu_routes import kept_weights, publish
from fastconvlstm.ops.conv.problem import Gradients, Operands, Options
from fastconvlstm.ops.extension import native
from fastconvlstm.ops.routes import is_explaining
from fastconvlstm.ops.weight_cache import Slot

_SOURCES = ("the input",)

# What torch's convolution takes, in the cycles of the engine's cost model: for a
# vector of multiply-adds at 90% of the peak rate, and for reordering a vector of weights.
_TORCH_MULTIPLY_ADD, _TORCH_COPY = 0.56, 8
# The engine must be this much faster than that, by a model that is often off by a fifth,
_MARGIN = 1.15
# and repay its longer way through Python.
_CALL_CYCLES = 30_000


@functools.lru_cache(maxsize=256)
def _converted(options: Options) -> Any:
    return native.conv.Options(options)


def gains(operands: Operands, options: Options, trains: bool) -> bool:
    input, weight, _ = operands
    threads, batch, _, *map_size = torch.get_num_threads(), *options.output_shape(operands)
    per_weight = batch * math.prod(map_size) * _TORCH_MULTIPLY_ADD + _TORCH_COPY
    torch_cycles = weight.numel() / native.conv.lanes() * per_weight / threads
    call = (_converted(options), input.shape, weight.shape, threads)
    cycles, uses_winograd = native.conv.estimate(*call, backward=False)
    cycles += _CALL_CYCLES
    if trains:
        cycles += native.conv.estimate(*call, backward=True)[0] + 3 * _CALL_CYCLES
        torch_cycles *= 3
    return bool(uses_winograd and cycles * _MARGIN < torch_cycles)


def forward(operands: Operands, options: Options, output: Tensor, slot: Slot | None) -> None:
    threads = torch.get_num_threads()
    report = native.conv.forward(
        _converted(options), operands, output, kept_weights(slot), threads, is_explaining()
    )
    if report:
        publish(report, options.op_name(), "forward", len(options.stride), _SOURCES)


def backward(
    operands: Operands,
    options: Options,
    grad_output: Tensor,
    gradients: Gradients,
    slot: Slot | None,
) -> None:
    kept, threads = kept_weights(slot), torch.get_num_threads()
    report = native.conv.backward(
        _converted(options), operands, grad_output, gradients, kept, threads, is_explaining()
    )
    if report:
        publish(report, options.op_name(), "backward", len(options.stride), _SOURCES)
