"""The C++ gate kernels, for float64 and bfloat16 around torch's convolution."""

import functools

import torch

from fastconvlstm.ops.extension import native
from fastconvlstm.ops.rnn.gate_kernels import BackwardStep, ForwardStep
from fastconvlstm.ops.rnn.problem import Options

_KERNELS = {torch.float64: native.rnn.float64_gates, torch.bfloat16: native.rnn.bfloat16_gates}

converted = functools.lru_cache(maxsize=256)(native.rnn.Options)


class CpuGates:
    def forward(self, step: ForwardStep, stage: int, options: Options) -> None:
        _KERNELS[options.dtype].forward(step, stage, converted(options), torch.get_num_threads())

    def backward(self, step: BackwardStep, stage: int, options: Options) -> None:
        _KERNELS[options.dtype].backward(step, stage, converted(options), torch.get_num_threads())
