"""Hands a convolution to the C++ engine."""

import functools
import math
import operator
from typing import Any

import torch
from torch import Tensor

from fastconvlstm.ops.conv.cpu_routes import kept_weights, publish
from fastconvlstm.ops.conv.problem import Gradients, Operands, Options
from fastconvlstm.ops.extension import native
from fastconvlstm.ops.routes import is_explaining
from fastconvlstm.ops.weight_cache import Slot

_SOURCES = ("the input",)

# Nanoseconds for a unit of each kind of work that `count_work` lists, in inference and in training,
# as bench/fit_routes.py fitted them on a Zen 3 core with AVX2. Only their ratios matter.
_TORCH_PRICES = (
    (42_200, 60_100, 0.204, 1.43, 9.21, 2.28, 2.6),
    (190_000, 293_000, 0.703, 8.76, 34.1, 24.8, 5.91),
)
_KERNEL_PRICES = (55_400, 0.308, 2.42, 0), (300_000, 0.296, 23.6, 8.36)
# The kernels must be this much faster by those prices, which are often off by a quarter, and by
# more where the channels do not fill a vector.
_MARGIN, _MARGIN_FOR_FEW_CHANNELS = 1.25, 2.0

# Torch gives a single sample of at most this many values to im2col and a GEMM, and not to oneDNN.
_MOST_FOR_IM2COL = 20480


@functools.lru_cache(maxsize=256)
def _converted(options: Options) -> Any:
    return native.conv.Options(options)


def count_work(
    operands: Operands, options: Options, trains: bool
) -> tuple[list[float], list[float]]:
    """Of torch, and of the kernels. Sizes are in vectors for each thread."""
    input, weight, _ = operands
    (filters, channels, *kernel), shape = weight.shape, options.output_shape(operands)
    lanes, threads = native.conv.lanes(), torch.get_num_threads()
    vectors, is_last = lanes * threads, input.stride(1) == 1 < channels
    inputs, positions = input.numel() / vectors, math.prod(shape) / filters / vectors
    patches = positions * math.prod(kernel) * channels

    is_small = len(input) == 1 and input.numel() <= _MOST_FOR_IM2COL
    uses_im2col = is_small and (len(kernel) == 1 or min(kernel[-2:]) <= 3)
    # oneDNN pads channels to whole vectors, except for channels-last input and for images.
    padded_filters = math.ceil(filters / lanes) * lanes
    padding = 1 if is_last or channels <= 3 else math.ceil(channels / lanes) * lanes / channels
    of_torch = [
        1,
        not uses_im2col,
        patches * padding * padded_filters,  # Multiply-adds.
        weight.numel() / vectors,
        inputs * padding * (not is_last),
        positions * padded_filters,
        patches * uses_im2col,
    ]
    call = _converted(options), input.shape, weight.shape, threads
    cycles = sum(native.conv.estimate(*call, backward) for backward in (False, True)[: 1 + trains])
    return of_torch, [1, cycles, inputs, positions * filters]


def gains(operands: Operands, options: Options, trains: bool) -> bool:
    filters, channels, *kernel = operands.weight.shape
    if max(kernel) == 1:  # Torch has a plain GEMM for that.
        return False
    of_torch, of_kernels = count_work(operands, options, trains)
    margin = _MARGIN if min(filters, channels) > native.conv.lanes() else _MARGIN_FOR_FEW_CHANNELS
    kernel_time = sum(map(operator.mul, of_kernels, _KERNEL_PRICES[trains]))
    return bool(margin * kernel_time < sum(map(operator.mul, of_torch, _TORCH_PRICES[trains])))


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
