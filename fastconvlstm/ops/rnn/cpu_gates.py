"""The C++ gate kernels, for float64 and bfloat16 around torch's convolution."""

from typing import Any

import torch

from fastconvlstm.ops.extension import native
from fastconvlstm.ops.rnn.gate_kernels import BackwardStep, ForwardStep
from fastconvlstm.ops.rnn.problem import ACTIVATIONS, Options

_KERNELS = {
    torch.float64: native.convlstm.float64_gates,
    torch.bfloat16: native.convlstm.bfloat16_gates,
}


def gate_arguments(options: Options) -> tuple[int, int, str]:
    return (
        ACTIVATIONS.index(options.activation),
        ACTIVATIONS.index(options.gate_activation),
        options.gate_order,
    )


def _arguments(step: ForwardStep | BackwardStep, options: Options) -> tuple[Any, ...]:
    return step._asdict(), *gate_arguments(options), torch.get_num_threads()


class CpuGates:
    def forward(self, step: ForwardStep, options: Options) -> None:
        _KERNELS[options.dtype].forward(*_arguments(step, options))

    def backward(self, step: BackwardStep, options: Options) -> None:
        _KERNELS[options.dtype].backward(*_arguments(step, options))
