"""What every back end receives."""

from typing import NamedTuple, Protocol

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
    """One per score. The others are found from the emissions', so only they can be left out."""

    emissions: Tensor
    transitions: Tensor | None
    start: Tensor | None


class Backend(Protocol):
    """Kernels that fill the tensors after `problem`, which has at least one sample and one node.

    All tensors are contiguous. A kernel returns False, having stayed in bounds, if the parents
    form a cycle or a parent, count or label is out of range.
    """

    def saved_size(self, problem: Problem, of_marginals: bool) -> int:
        """How many scores `forward`, or `marginals`, leaves for its backward pass."""

    def forward(self, problem: Problem, values: Tensor, saved: Tensor | None, mean: bool) -> bool:
        """Each sample's loss, or its log-partition if there are no labels.

        If `values` is a scalar, it gets their sum or their mean.
        """

    def backward(
        self, problem: Problem, saved: Tensor, grad_values: Tensor, mean: bool, gradients: Gradients
    ) -> bool: ...

    def marginals(self, problem: Problem, result: Tensor, saved: Tensor | None) -> bool: ...

    def marginals_backward(
        self, problem: Problem, saved: Tensor, grad_marginals: Tensor, gradients: Gradients
    ) -> bool: ...

    def decode(self, problem: Problem, result: Tensor) -> bool: ...
