"""The C++ gate kernels, for float64 and bfloat16 around torch's convolution."""

import functools
from typing import Any

import torch

from fastconvlstm.ops.extension import native
from fastconvlstm.ops.rnn.gate_kernels import BackwardStep, ForwardStep
from fastconvlstm.ops.rnn.problem import Options


@functools.lru_cache(maxsize=256)
def converted(options: Options) -> Any:
    return native.rnn.Options(options)


def _kernels(options: Options) -> Any:
    return native.rnn.float64_gates if options.dtype == torch.float64 else native.rnn.bfloat16_gates


class CpuGates:
    def forward(self, step: ForwardStep, stage: int, options: Options) -> None:
        _kernels(options).forward(step, stage, converted(options), torch.get_num_threads())

    def backward(self, step: BackwardStep, stage: int, options: Options) -> None:
        _kernels(options).backward(step, stage, converted(options), torch.get_num_threads())
