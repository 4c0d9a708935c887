"""The description of a call that every back end receives.

T is the number of steps, B the batch, C the hidden channels, G the cell's number of gates, S the
1 to 3 axes of the state's map and K the kernel's. Time always comes first here. Everything about
c is None for a cell whose only state is h.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fastconvlstm.ops.conv.problem import convolved_size
from fastconvlstm.ops.weight_cache import Slot

ACTIVATIONS = ("sigmoid", "tanh", "relu", "hard_sigmoid", "hard_sigmoid_keras2", "identity")

# Where a back end may keep packed weights between calls. None outside `cached_weights()`.
Cache = Slot | None


class Options(NamedTuple):
    backend: str
    steps: int  # T, at least 1
    dtype: torch.dtype  # Of the products, the output, and every final state but the last.
    state_dtype: torch.dtype  # Of the last one, which is in `accumulator_dtype` between steps.
    cell: str = "lstm"  # A key of `cells.CELLS`.
    activation: str = "tanh"
    gate_activation: str = "sigmoid"
    gate_order: str = "ifgo"  # Of the G * C axis of the weights, the bias and a convolved input.
    padding_mode: str = "zeros"  # Of both convolutions.
    # The hidden state's convolution pads each axis by (k - 1) // 2 before and k // 2 after. So does
    # the input's if these four are empty. Otherwise each has one entry per axis.
    stride: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    padding_before: tuple[int, ...] = ()
    padding_after: tuple[int, ...] = ()
    reverse: bool = False  # Runs from step T - 1 down to 0; outputs stay at their own step.
    return_sequences: bool = True
    batch_major: bool = False  # The output is laid out so that swapping T and B is contiguous.
    recompute: bool = False

    # Methods and not properties, which torch 2.10 cannot compile on a named tuple.
    def accumulator_dtype(self) -> torch.dtype:
        return torch.float64 if self.dtype == torch.float64 else torch.float32

    def has_geometry(self) -> bool:
        """Whether the input's convolution differs from the hidden state's."""
        return len(self.stride) > 0

    def op_name(self) -> str:
        """As `explain()` shows it: "conv_lstm" or "conv_gru"."""
        return "conv_" + self.cell.partition("_")[0]


class Operands(NamedTuple):
    """The tensors of a call, with any strides. At least one of input, h_0 and c_0 is present.

    Their floating dtypes may differ, as they do under autocast: a back end casts what it needs to.
    Without `weight_ih`, `input` is already convolved, (T, B, G * C, *S), and is added to the gates.
    """

    input: Tensor | None  # (T, B, Cin, *map); the map is S unless the options have a geometry.
    weight_ih: Tensor | None  # (G * C, Cin, *K)
    weight_hh: Tensor  # (G * C, C, *K)
    bias: Tensor | None  # (G * C,)
    cell_parameter: Tensor | None  # See `Cell.parameter`. `gate_order` does not apply to it.
    h_0: Tensor | None  # (B, C, *S); None is zero
    c_0: Tensor | None = None  # (B, C, *S); None is zero
    mask: Tensor | None = None  # (T, B) bool; True for a real frame

    def state_shape(self, options: Options) -> tuple[int, ...]:
        if self.input is None:
            state = self.h_0 if self.h_0 is not None else self.c_0
            assert state is not None
            return tuple(state.shape)
        _, batch, _, *map_size = self.input.shape
        if options.has_geometry():
            map_size = convolved_size(options, map_size, self.weight_hh.shape[2:])
        return (batch, self.weight_hh.shape[1], *map_size)


class Gradients(NamedTuple):
    """Buffers that a backward pass overwrites, shaped like the operands; None if not wanted.

    They are contiguous, except that `input` may have any strides on its first two axes. On a GPU,
    the maps are channels-last if the input's are.
    """

    input: Tensor | None
    weight_ih: Tensor | None
    weight_hh: Tensor | None
    bias: Tensor | None
    cell_parameter: Tensor | None
    h_0: Tensor | None
    c_0: Tensor | None


class Results(NamedTuple):
    """Buffers that a forward pass overwrites, in any floating dtype.

    They are contiguous, except that `output` may have any strides on its first two axes. On a GPU,
    they are channels-last if the input is.
    """

    output: Tensor | None  # (T, B, C, *S), zero at masked frames
    h_n: Tensor  # (B, C, *S)
    c_n: Tensor | None = None  # (B, C, *S)

    def states(self) -> tuple[Tensor, ...]:
        return (self.h_n,) if self.c_n is None else (self.h_n, self.c_n)


class ResultGradients(NamedTuple):
    """Gradients of the results, with any strides and floating dtype. None is zero."""

    output: Tensor | None
    h_n: Tensor | None
    c_n: Tensor | None = None


class Saved(NamedTuple):
    """What a forward pass leaves for backward passes, which never change it.

    The layout is the back end's own, and a field that it does not need is empty. Sizes and dtypes
    follow from the call alone, never from the machine: compiled graphs record them, and are cached.
    """

    gates: Tensor
    cells: Tensor
    hiddens: Tensor


class Backend(Protocol):
    """A module of kernels. Its calls have checked arguments and no empty axis."""

    def allocate_saved(self, operands: Operands, options: Options) -> Saved:
        """Also runs on fake tensors with symbolic sizes, so it only allocates."""

    def forward(
        self,
        operands: Operands,
        options: Options,
        results: Results,
        saved: Saved | None,
        cache: Cache,
    ) -> None:
        """Without `saved`, its working memory does not grow with T."""

    def backward(
        self,
        operands: Operands,
        options: Options,
        saved: Saved,
        incoming: ResultGradients,
        gradients: Gradients,
        cache: Cache,
    ) -> None: ...
