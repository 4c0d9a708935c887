"""What distinguishes one recurrent cell from another."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

Function = Callable[[Tensor], Tensor]
States = tuple[Tensor, ...]


class Step(NamedTuple):
    """What a cell's reference step reads besides its states. Gates are in `Cell.gates` order."""

    from_input: Tensor  # The input's convolution plus the bias; broadcasts to (B, G * C, *S).
    convolutions: Sequence[Function]  # With the rows of weight_hh of each of `Cell.stages`.
    parameter: Tensor | None  # `Cell.parameter`, shaped to broadcast over the map.
    activation: Function
    gate_activation: Function


class CellParameter(NamedTuple):
    """A cell's own optional parameter, (width * C,), beside the two weights and the bias."""

    name: str
    width: int
    may_vary_over_map: bool  # Whether (width * C, *S) is allowed too.


class Cell(NamedTuple):
    name: str
    gates: str  # One letter for each of the G gates, in the default order.
    stages: tuple[str, ...]  # The gates of each convolution of the hidden state, in turn.
    states: tuple[str, ...]  # h comes first. The last one adds up over time, so it is kept wide.
    parameter: CellParameter | None
    saves: tuple[str, ...]  # The (B, C, *S) maps that the derivative of one step needs.
    step: Callable[[Step, States], States]  # The definition, in plain PyTorch.
    # Gates whose hidden convolution is not simply added to their input's.
    kept_apart: str = ""

    def shares_gradients(self) -> bool:
        """Whether the results of the input's and the hidden convolution have the same gradient."""
        return len(self.stages) == 1 and not self.kept_apart
