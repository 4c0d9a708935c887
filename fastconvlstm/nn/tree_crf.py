"""A CRF layer over a given tree."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fastconvlstm.functional.tree_crf import (
    Counts,
    Parents,
    as_indices,
    tree_crf_decode,
    tree_crf_log_partition,
    tree_crf_loss,
    tree_crf_marginals,
)
from fastconvlstm.ops.arguments import check_count, check_dtype, check_tensor
from fastconvlstm.ops.crf.checks import node_depths


class TreeCRF(nn.Module):
    """A conditional random field over the nodes of a given tree or forest.

    Args:
        num_labels: an int, or one count per node. K is the largest count, and emissions past a
            node's own count are ignored.
        parents: (N,), each node's parent or -1 for a root. Without it, each call brings its own.
        shared_transitions: one table for all edges, or one per edge. By default a module with
            `parents` has one per edge, and a module without has a shared one.
        allowed: bool, (K, K) or (N, K, K). False forbids a pair ``[parent_label, child_label]``.

    Attributes:
        transitions: (K, K), or (N, K, K) indexed by the child. Starts at zero.
        start: (K,), or (N, K) beside a table per edge; added at the roots. Starts at zero.

    Every method takes `emissions` (B, N, K), and optionally `parents`, (N,) or (B, N), and a bool
    `mask` (B, N). See :func:`fastconvlstm.functional.tree_crf_loss`.

    Example:
        >>> crf = TreeCRF(5, parents=[-1, 0, 0, 1])
        >>> emissions, labels = torch.randn(8, 4, 5), torch.randint(5, (8, 4))
        >>> crf(emissions, labels).backward()
        >>> crf.decode(emissions).shape
        torch.Size([8, 4])
    """

    parents: Tensor | None
    label_counts: Tensor | None
    allowed: Tensor | None

    def __init__(
        self,
        num_labels: int | Counts,
        parents: Parents | None = None,
        *,
        shared_transitions: bool | None = None,
        allowed: Tensor | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        tree = None if parents is None else _one_per_node("parents", parents)
        counts = None
        if getattr(num_labels, "ndim", 0) > 0 or isinstance(num_labels, (list, tuple, range)):
            counts = _one_per_node("num_labels", num_labels)
            check_count("num_labels", int(counts.min()))
            self.num_labels = int(counts.max())
        else:
            check_count("num_labels", num_labels)
            self.num_labels = int(num_labels)  # type: ignore[arg-type]
        nodes = None if counts is None else len(counts)
        if tree is not None:
            node_depths(tree)
            if nodes not in (None, len(tree)):
                raise ValueError(f"num_labels: expected {len(tree)} counts, got {nodes}")
            nodes = len(tree)

        self.shared_transitions = tree is None if shared_transitions is None else shared_transitions
        shape: tuple[int, ...] = (self.num_labels, self.num_labels)
        if not self.shared_transitions:
            if nodes is None:
                raise ValueError(
                    "shared_transitions: expected True, since neither parents nor a count of "
                    "labels per node says how many edges there are, got False"
                )
            shape = (nodes, *shape)
        self.transitions = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.start = nn.Parameter(torch.empty(shape[:-1], device=device, dtype=dtype))
        if allowed is not None:
            _check_allowed(allowed, self.num_labels, nodes)
        for name, buffer in (("parents", tree), ("label_counts", counts), ("allowed", allowed)):
            copy = None if buffer is None else buffer.to(self.start.device, copy=True)
            self.register_buffer(name, copy)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.transitions)
        nn.init.zeros_(self.start)

    def forward(
        self,
        emissions: Tensor,
        labels: Tensor,
        *,
        parents: Parents | None = None,
        mask: Tensor | None = None,
        reduction: str = "mean",
    ) -> Tensor:
        """The negative log-likelihood of `labels` (B, N), where -100 is an unknown label."""
        return self._run(
            tree_crf_loss, emissions, parents, mask, labels=labels, reduction=reduction
        )

    def log_partition(
        self, emissions: Tensor, *, parents: Parents | None = None, mask: Tensor | None = None
    ) -> Tensor:
        """The log of the normaliser, (B,)."""
        return self._run(tree_crf_log_partition, emissions, parents, mask)

    def marginals(
        self, emissions: Tensor, *, parents: Parents | None = None, mask: Tensor | None = None
    ) -> Tensor:
        """The probability of each label at each node, (B, N, K)."""
        return self._run(tree_crf_marginals, emissions, parents, mask)

    def decode(
        self, emissions: Tensor, *, parents: Parents | None = None, mask: Tensor | None = None
    ) -> Tensor:
        """The best labelling, (B, N) int64, with -1 at absent nodes."""
        return self._run(tree_crf_decode, emissions, parents, mask)

    def _run(
        self,
        function: Callable[..., Tensor],
        emissions: Tensor,
        parents: Parents | None,
        mask: Tensor | None,
        **others: Any,
    ) -> Tensor:
        check_tensor("emissions", emissions)
        if emissions.dim() != 3 or emissions.shape[2] != self.num_labels:
            raise ValueError(
                f"emissions: expected shape (batch, nodes, {self.num_labels}), "
                f"got {tuple(emissions.shape)}"
            )
        if parents is None:
            parents = self.parents
            if parents is None:
                raise ValueError("parents: expected a tree, since the module has none, got None")
            if emissions.shape[1] != parents.shape[0]:
                raise ValueError(
                    f"emissions: expected the tree's {len(parents)} nodes, got {emissions.shape[1]}"
                )
        transitions: Tensor = self.transitions
        if (allowed := self.allowed) is not None:
            transitions = torch.where(allowed, transitions, -math.inf)
        return function(
            emissions,
            transitions,
            parents,
            start=self.start,
            mask=mask,
            num_labels=self.label_counts,
            **others,
        )

    def extra_repr(self) -> str:
        nodes = "" if self.parents is None else f", nodes={len(self.parents)}"
        return f"{self.num_labels}{nodes}, shared_transitions={self.shared_transitions}"


def _one_per_node(name: str, value: Any) -> Tensor:
    values = as_indices(name, value, "cpu")  # Readable even under torch.device("meta").
    if values.dim() != 1 or len(values) == 0:
        raise ValueError(f"{name}: expected one int per node, got shape {tuple(values.shape)}")
    return values


def _check_allowed(allowed: Tensor, size: int, nodes: int | None) -> None:
    check_tensor("allowed", allowed)
    check_dtype("allowed", allowed, (torch.bool,))
    shapes = [(size, size)] if nodes is None else [(size, size), (nodes, size, size)]
    if allowed.shape not in shapes:
        expected = " or ".join(map(str, shapes))
        raise ValueError(f"allowed: expected shape {expected}, got {tuple(allowed.shape)}")
