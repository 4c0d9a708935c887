"""The description of a convolution that a back end receives.

B is the batch, S the 1 to 3 axes of a map and K the kernel's. There is one group.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from fastconvlstm.ops.weight_cache import Slot


class Operands(NamedTuple):
    """float32 tensors on the CPU."""

    input: Tensor  # (B, Cin, *S)
    weight: Tensor  # (Cout, Cin, *K)
    bias: Tensor | None  # (Cout,)


class Options(NamedTuple):
    """Each tuple has one entry per axis."""

    backend: str
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding_before: tuple[int, ...]
    padding_after: tuple[int, ...]
    padding_mode: str
    is_forced: bool = False  # The kernels run even where torch would be faster.

    def output_shape(self, operands: Operands) -> tuple[int, ...]:
        batch, _, *map_size = operands.input.shape
        channels, _, *kernel_size = operands.weight.shape
        return (batch, channels, *convolved_size(self, map_size, kernel_size))

    def op_name(self) -> str:
        return f"conv{len(self.stride)}d"


def convolved_size(options: Any, map_size: Sequence[int], kernel_size: Sequence[int]) -> list[int]:
    """The output's map. `options` has the stride, the dilation and the paddings of `Options`."""
    sizes = []
    for axis, kernel in enumerate(kernel_size):
        padded = options.padding_before[axis] + map_size[axis] + options.padding_after[axis]
        reach = (kernel - 1) * options.dilation[axis] + 1
        sizes.append((padded - reach) // options.stride[axis] + 1)
    return sizes


class Results(NamedTuple):
    output: Tensor


class Gradients(NamedTuple):
    """Buffers that a backward pass overwrites, shaped like the operands; None if not wanted."""

    input: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


class Backend(Protocol):
    """A module of kernels. Its calls have checked arguments and no empty axis.

    The input, the output and their gradients are each dense, as NCHW or as NHWC. The weight and
    the bias have any strides, and their gradients are contiguous. Each pass records its route.
    """

    def gains(self, operands: Operands, options: Options, trains: bool) -> bool:
        """Whether the kernels beat torch. It reads only sizes and strides."""

    def forward(
        self, operands: Operands, options: Options, output: Tensor, slot: Slot | None
    ) -> None: ...

    def backward(
        self,
        operands: Operands,
        options: Options,
        grad_output: Tensor,
        gradients: Gradients,
        slot: Slot | None,
    ) -> None: ...
