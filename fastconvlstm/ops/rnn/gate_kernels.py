"""What the stepwise passes ask of a pair of gate kernels: a cell's pointwise arithmetic.

A step is one or more stages, as `Cell.stages` lists them. Each stage convolves `hidden`, and then
a kernel maps (hidden, carry) to (new_hidden, new_carry). The *carry* is the cell's last state at
full precision: an LSTM's c, or a GRU's h. An earlier stage leaves the carry alone, and its
`new_hidden` is what the next stage convolves, such as a GRU's r * h.

Every tensor is dense NHWC. B is the batch, P the pixels of a map, C the hidden channels, G the
cell's gates and Gs the stage's. *Narrow* stands for `options.dtype` and *wide* for
`options.accumulator_dtype`. Gates lie in `options.gate_order`, and a stage touches only its own
part of an axis of G * C. A term that is None is zero. Nothing that a kernel writes overlaps
anything else in its step.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

from fastconvlstm.ops.rnn.problem import Options


class ForwardStep(NamedTuple):
    """A masked sample keeps its `hidden` and its `carry`."""

    from_input: Tensor | None  # (B, P, G * C) narrow
    from_hidden: Tensor | None  # (B, P, Gs * C) narrow
    bias: Tensor | None  # (G * C,) wide
    parameter: Tensor | None  # (1 or P, width * C) wide; see `Cell.parameter`
    mask: Tensor | None  # (B,) bool; True for a real frame
    hidden: Tensor  # (B, P, C) narrow; read only for masked samples
    carry: Tensor  # (B, P, C) wide
    # Written:
    new_hidden: Tensor  # (B, P, C) narrow
    new_carry: Tensor | None  # (B, P, C) wide; only in the last stage
    # (B, P, (len(Cell.saves) - 1) * C) narrow: whatever later stages and the backward kernel need.
    # A step's stages share it. It is None for a cell of one stage when nothing is saved.
    sums: Tensor | None


class BackwardStep(NamedTuple):
    """The gradient of `new_hidden` is `from_later + grad_new_hidden + grad_output`.

    Stages run last to first, and each one's `grad_carry` is the next one's `grad_new_carry`. Within
    a step a cell may pass what it likes that way. A masked sample ignores `grad_output`, passes on
    the rest of that sum as `grad_hidden` and `grad_new_carry` as `grad_carry`, has zero gradients
    of its gates and adds nothing to `grad_parameter`.
    """

    sums: Tensor  # These five are as the whole forward step left them.
    parameter: Tensor | None
    mask: Tensor | None
    carry: Tensor
    new_carry: Tensor
    from_later: Tensor | None  # (B, P, C) narrow; through the convolution of the stage that follows
    grad_output: Tensor | None  # (B, P, C) narrow; only in the last stage
    grad_new_hidden: Tensor | None  # (B, P, C) wide
    grad_new_carry: Tensor  # (B, P, C) wide
    # Written:
    grad_from_input: Tensor  # (B, P, G * C) narrow
    grad_from_hidden: Tensor | None  # (B, P, Gs * C) narrow; None where it is `grad_from_input`
    grad_hidden: Tensor | None  # (B, P, C) wide; only with a mask, and zero for a real frame
    grad_carry: Tensor  # (B, P, C) wide
    # Added to, element by element:
    grad_parameter: Tensor | None  # (B, P, width * C) wide


class GateKernels(Protocol):
    """One stage of `Cell.step` after its convolution, and the derivative of that."""

    def forward(self, step: ForwardStep, stage: int, options: Options) -> None: ...

    def backward(self, step: BackwardStep, stage: int, options: Options) -> None: ...
