"""The description of a call that every back end receives.

T is the number of steps, B the batch, C the hidden channels, S the map's 1 to 3 axes and K the
kernel's. Time always comes first here.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

# The kernels number these by position.
ACTIVATIONS = ("sigmoid", "tanh", "relu", "hard_sigmoid", "hard_sigmoid_keras2", "identity")
PADDING_MODES = ("zeros", "reflect", "replicate", "circular")

State = tuple[Tensor, Tensor]  # h and c


class Operands(NamedTuple):
    """The tensors of a call, with any strides. At least one of input, h_0 and c_0 is present.

    Their floating dtypes may differ, as they do under autocast: a back end casts what it needs to.
    Without `weight_ih`, `input` is already convolved, (T, B, 4C, *S), and is added to the gates.
    """

    input: Tensor | None  # (T, B, Cin, *S)
    weight_ih: Tensor | None  # (4C, Cin, *K)
    weight_hh: Tensor  # (4C, C, *K)
    bias: Tensor | None  # (4C,)
    peephole: Tensor | None  # (3C,) or (3C, *S); always in the order i, f, o
    h_0: Tensor | None  # (B, C, *S); None is zero
    c_0: Tensor | None  # (B, C, *S); None is zero
    mask: Tensor | None  # (T, B) bool; True for a real frame

    # Not a property, which torch 2.10 cannot compile on a named tuple.
    def state_shape(self) -> tuple[int, ...]:
        if self.input is not None:
            shape = self.input.shape
            return (shape[1], self.weight_hh.shape[1], *shape[3:])
        state = self.h_0 if self.h_0 is not None else self.c_0
        assert state is not None
        return tuple(state.shape)


class Gradients(NamedTuple):
    """Buffers that a backward pass overwrites, shaped like the operands; None if not wanted.

    They are contiguous, except that `input` may have any strides on its first two axes.
    """

    input: Tensor | None
    weight_ih: Tensor | None
    weight_hh: Tensor | None
    bias: Tensor | None
    peephole: Tensor | None
    h_0: Tensor | None
    c_0: Tensor | None


class Options(NamedTuple):
    backend: str
    steps: int  # T, at least 1
    dtype: torch.dtype  # Of the products, the output and h_n.
    cell_dtype: torch.dtype  # Of c_n. Between steps, c is kept in `accumulator_dtype`.
    activation: str = "tanh"
    gate_activation: str = "sigmoid"
    gate_order: str = "ifgo"  # Of the 4C axis of the weights, the bias and a convolved input.
    padding_mode: str = "zeros"  # Each axis is padded by (k - 1) // 2 before and k // 2 after.
    reverse: bool = False  # Runs from step T - 1 down to 0; outputs stay at their own step.
    return_sequences: bool = True
    batch_major: bool = False  # The output is laid out so that swapping T and B is contiguous.
    recompute: bool = False

    def accumulator_dtype(self) -> torch.dtype:
        return torch.float64 if self.dtype == torch.float64 else torch.float32


class Results(NamedTuple):
    """Buffers that a forward pass overwrites, in any floating dtype.

    They are contiguous, except that `output` may have any strides on its first two axes.
    """

    output: Tensor | None  # (T, B, C, *S), zero at masked frames
    h_n: Tensor  # (B, C, *S)
    c_n: Tensor  # (B, C, *S)


class ResultGradients(NamedTuple):
    """Gradients of the results, with any strides and floating dtype. None is zero."""

    output: Tensor | None
    h_n: Tensor | None
    c_n: Tensor | None


class Saved(NamedTuple):
    """What a forward pass leaves for backward passes, which never change it.

    The layout is the back end's own, and a field that it does not need is empty.
    """

    gates: Tensor
    cells: Tensor
    hiddens: Tensor


class Backend(Protocol):
    """A module of kernels. Its calls have checked arguments and no empty axis."""

    def allocate_saved(self, operands: Operands, options: Options) -> Saved:
        """Also runs on fake tensors with symbolic sizes, so it only allocates."""

    def forward(
        self, operands: Operands, options: Options, results: Results, saved: Saved | None
    ) -> None:
        """Without `saved`, its working memory does not grow with T."""

    def backward(
        self,
        operands: Operands,
        options: Options,
        saved: Saved,
        incoming: ResultGradients,
        gradients: Gradients,
    ) -> None: ...
