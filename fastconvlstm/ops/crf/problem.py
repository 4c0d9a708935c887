"""What every back end receives."""

from typing import NamedTuple, Protocol

from torch import Tensor

UNKNOWN_LABEL = -100


class Problem(NamedTuple):
    """A batch of forests. The scores come first, and share one dtype: float32 or float64.

    Indices are int64, and masks, sets and constraints are bool. Nothing of an absent node is read,
    and neither is the table or the edge type of a root.

    Without `parents`, each sample is a chain: a present node's parent is the present node before
    it, or the one after it if `reverse`. The root gets `start`, and the leaf gets `end`.
    """

    emissions: Tensor  # (batch, nodes, labels)
    transitions: Tensor  # ([[batch,] nodes,] parent's labels, child's labels), or (types, ...)
    start: Tensor | None = None  # ([nodes,] labels), and (labels,) in a chain
    end: Tensor | None = None  # (labels,), only in a chain
    parents: Tensor | None = None  # ([batch,] nodes)
    mask: Tensor | None = None  # (batch, nodes)
    num_labels: Tensor | None = None  # (nodes,)
    edge_types: Tensor | None = None  # ([batch,] nodes): the table of the edge to each parent
    # Constraints. Where one is False the score is -inf, whatever it holds, and its gradient is 0.
    allowed: Tensor | None = None  # (labels, labels), for every table
    allowed_start: Tensor | None = None  # (labels,), only beside `start`
    allowed_end: Tensor | None = None  # (labels,), only beside `end`
    # The gold labels of a loss, in at most one of two forms.
    labels: Tensor | None = None  # (batch, nodes)
    label_sets: Tensor | None = None  # (batch, nodes, labels). An empty set forbids its sample.
    reverse: bool = False  # Only in a chain that is being decoded.


class Gradients(NamedTuple):
    """One per score. The others are found from the emissions', so only they can be left out."""

    emissions: Tensor
    transitions: Tensor | None
    start: Tensor | None
    end: Tensor | None


class DeclinedError(Exception):
    """A kernel cannot be precise on these scores, so the reference has to do its work."""


class Backend(Protocol):
    """Kernels that fill the tensors after `problem`, which has at least one sample and one node.

    The tensors are contiguous, except on the CPU, whose kernels copy any that are not. A kernel
    returns False, having stayed in bounds, if the parents form a cycle or an index is out of range.
    A GPU cannot tell so soon, and raises the error from a later call. A back end may leave out any
    kernel after `decode`, or raise `DeclinedError`, and the reference then does the work.

    In a sample whose every labelling is forbidden, probabilities, entropy and gradients are 0 and
    labels are -1. In one that reads a NaN or +inf score, they are NaN and -1.
    """

    def saved_size(self, problem: Problem, query: str) -> int:
        """How many scores the kernel named `query` leaves for its backward pass.

        It follows from shapes alone, which may be symbolic, and is the same on every machine.
        """

    def forward(self, problem: Problem, values: Tensor, saved: Tensor | None, mean: bool) -> bool:
        """Each sample's loss, or its log-partition if there are no gold labels.

        If `values` is a scalar, it gets their sum or their mean.
        """

    def backward(
        self, problem: Problem, saved: Tensor, grad_values: Tensor, mean: bool, gradients: Gradients
    ) -> bool: ...

    def marginals(self, problem: Problem, result: Tensor, saved: Tensor | None) -> bool:
        """(batch, nodes, labels)."""

    def decode(self, problem: Problem, result: Tensor) -> bool:
        """(batch, nodes). Ties go to the lowest label, root first."""

    def topk(self, problem: Problem, scores: Tensor, labels: Tensor) -> bool:
        """The k best labellings, best first: (batch, k) and (batch, k, nodes).

        Past the feasible ones they are -inf and -1. The first is `decode`'s.
        """

    def sample(self, problem: Problem, noise: Tensor, result: Tensor) -> bool:
        """Both are (batch, draws, nodes), and `noise` is uniform in [0, 1), in the scores' dtype.

        Given its parent's label, a node takes the first label whose cumulative probability exceeds
        its noise. Whatever the rounding, that is never a label of probability 0.
        """

    def entropy(self, problem: Problem, result: Tensor, saved: Tensor | None) -> bool:
        """(batch,)."""

    def pair_marginals(self, problem: Problem, result: Tensor, saved: Tensor | None) -> bool:
        """(batch, nodes, parent's labels, child's labels), with zeros at roots and absent nodes."""

    def marginals_backward(
        self, problem: Problem, saved: Tensor, grad: Tensor, gradients: Gradients
    ) -> bool: ...

    def entropy_backward(
        self, problem: Problem, saved: Tensor, grad: Tensor, gradients: Gradients
    ) -> bool: ...

    def pair_marginals_backward(
        self, problem: Problem, saved: Tensor, grad: Tensor, gradients: Gradients
    ) -> bool: ...
