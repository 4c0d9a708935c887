"""What `stepwise.py` asks of a pair of gate kernels.

Every tensor is dense. B is the batch, P the pixels of a map and C the hidden channels. *Narrow*
stands for `options.dtype` and *wide* for `options.accumulator_dtype`. An axis of 4C holds the gates
in `options.gate_order`, and one of 3C holds i, f, o. A term that is None is zero, and nothing that
a kernel writes overlaps anything else in its step.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

from fastconvlstm.ops.rnn.problem import Options


class ForwardStep(NamedTuple):
    """The gates' sums are `from_input + from_hidden + bias`. A masked sample keeps its state."""

    from_input: Tensor | None  # (B, P, 4C) narrow
    from_hidden: Tensor | None  # (B, P, 4C) narrow
    bias: Tensor | None  # (4C,) wide
    peephole: Tensor | None  # (1, 3C) or (P, 3C) wide
    mask: Tensor | None  # (B,) bool; True for a real frame
    hidden: Tensor  # (B, P, C) narrow; read only for masked samples
    cell: Tensor  # (B, P, C) wide
    # Written:
    new_hidden: Tensor  # (B, P, C) narrow
    new_cell: Tensor  # (B, P, C) wide
    gates: Tensor | None  # (B, P, 4C) narrow; whatever the backward kernel needs


class BackwardStep(NamedTuple):
    """The new hidden state's gradient is `from_later + grad_new_hidden + grad_output`.

    A masked sample ignores `grad_output`, passes on the rest of that sum as `grad_hidden` and
    `grad_new_cell` as `grad_cell`, has zero `grad_gates` and adds nothing to `grad_peephole`.
    """

    gates: Tensor  # These five are as the forward kernel left them.
    peephole: Tensor | None
    mask: Tensor | None
    cell: Tensor
    new_cell: Tensor
    from_later: Tensor | None  # (B, P, C) narrow; through the next step's convolution
    grad_output: Tensor | None  # (B, P, C) narrow
    grad_new_hidden: Tensor | None  # (B, P, C) wide
    grad_new_cell: Tensor  # (B, P, C) wide
    # Written:
    grad_gates: Tensor  # (B, P, 4C) narrow; of the gates' sums
    grad_hidden: Tensor | None  # (B, P, C) wide; only with a mask, and zero for a real frame
    grad_cell: Tensor  # (B, P, C) wide
    # Added to, element by element:
    grad_peephole: Tensor | None  # (B, P, 3C) wide


class GateKernels(Protocol):
    """The arithmetic of `reference.update_state`, and its derivative."""

    def forward(self, step: ForwardStep, options: Options) -> None: ...

    def backward(self, step: BackwardStep, options: Options) -> None: ...
