"""The CPU back end: the fused kernels, or torch's convolution where that is the better one."""

import torch

from fastconvlstm.ops.extension import native
from fastconvlstm.ops.rnn import cpu_fused
from fastconvlstm.ops.rnn.cpu_gates import CpuGates
from fastconvlstm.ops.rnn.problem import (
    Backend,
    Cache,
    Gradients,
    Operands,
    Options,
    ResultGradients,
    Results,
    Saved,
)
from fastconvlstm.ops.rnn.stepwise import Stepwise

# The fused kernels compute in float32. That is too coarse for float64, and no match for the
# matrix units that some CPUs have for bfloat16.
STEPWISE: dict[torch.dtype, Backend] = {torch.float64: Stepwise(CpuGates())}
if native.has_bfloat16_matrix_unit():
    STEPWISE[torch.bfloat16] = STEPWISE[torch.float64]


def _route(options: Options) -> Backend:
    return STEPWISE.get(options.dtype, cpu_fused)


def allocate_saved(operands: Operands, options: Options) -> Saved:
    return _route(options).allocate_saved(operands, options)


def forward(
    operands: Operands, options: Options, results: Results, saved: Saved | None, cache: Cache
) -> None:
    _route(options).forward(operands, options, results, saved, cache)


def backward(
    operands: Operands,
    options: Options,
    saved: Saved,
    incoming: ResultGradients,
    gradients: Gradients,
    cache: Cache,
) -> None:
    _route(options).backward(operands, options, saved, incoming, gradients, cache)
