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

# What torch's convolution takes for one vector, in the cycles of the engine's cost model: to
# multiply and add, and to reorder weights, or maps that are not channels-last.
_TORCH_MULTIPLY_ADD, _TORCH_REORDER_WEIGHT, _TORCH_REORDER_MAP = 0.6, 14, 6
# The engine must be this much faster than that, since the model is often off by a fifth,
_MARGIN = 1.2
# and repay its longer way through Python.
_CALL_CYCLES = 30_000


@functools.lru_cache(maxsize=256)
def _converted(options: Options) -> Any:
    return native.conv.Options(options)


def gains(operands: Operands, options: Options, trains: bool) -> bool:
    input, weight, _ = operands
    if math.prod(weight.shape[2:]) == 1:  # Torch has a plain GEMM for that.
        return False
    threads, outputs = torch.get_num_threads(), math.prod(options.output_shape(operands))
    floats = weight.numel() * (outputs / len(weight) * _TORCH_MULTIPLY_ADD + _TORCH_REORDER_WEIGHT)
    if input.stride(1) != 1:
        floats += (input.numel() + outputs) * _TORCH_REORDER_MAP
    torch_cycles = floats / native.conv.lanes() / threads
    call = (_converted(options), input.shape, weight.shape, threads)
    cycles = native.conv.estimate(*call, backward=False) + _CALL_CYCLES
    if trains:
        cycles += native.conv.estimate(*call, backward=True) + 3 * _CALL_CYCLES
        torch_cycles *= 3
    return bool(cycles * _MARGIN < torch_cycles)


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
