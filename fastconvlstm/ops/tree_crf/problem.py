"""What every back end receives."""

from typing import NamedTuple

from torch import Tensor

UNKNOWN_LABEL = -100


class Problem(NamedTuple):
    """A batch of forests. The scores come first, and share one dtype: float32 or float64."""

    emissions: Tensor  # (batch, nodes, labels)
    transitions: Tensor  # ([[batch,] nodes,] parent's labels, child's labels)
    start: Tensor | None  # ([nodes,] labels)
    parents: Tensor  # ([batch,] nodes)
    mask: Tensor | None  # (batch, nodes)
    num_labels: Tensor | None  # (nodes,)
    labels: Tensor | None  # (batch, nodes)


class Gradients(NamedTuple):
    """One per score of a problem, or None where it is not wanted."""

    emissions: Tensor | None
    transitions: Tensor | None
    start: Tensor | None
