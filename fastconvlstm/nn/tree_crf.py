"""A CRF layer over a given tree."""

from typing import Any

import torch
from torch import Tensor, nn

from fastconvlstm.nn.crf import CRFBase, Shape
from fastconvlstm.ops.arguments import check_count
from fastconvlstm.ops.crf.checks import node_depths
from fastconvlstm.ops.crf.inputs import Counts, Indices, as_indices
from fastconvlstm.ops.crf.problem import Problem


class TreeCRF(CRFBase):
    """A conditional random field over the nodes of a given tree or forest.

    Every method takes `emissions` (B, N, K), and the keywords `parents`, (N,) or (B, N); `mask`,
    (B, N), bool or integer; and `edge_types`, (N,) or (B, N). A masked node is never read, and its
    children become roots. See :func:`fastconvlstm.functional.tree_crf_loss`.

    Args:
        num_labels: an int, or one count per node. K is the largest count, and emissions past a
            node's own count are ignored.
        parents: (N,), each node's parent or -1 for a root. Without it, each call brings its own.
        shared_transitions: one table for all edges, or one per edge. By default a module with
            `parents` has one per edge, and a module without has a shared one.
        num_edge_types: E, for a table per type of edge instead. Each call then brings `edge_types`.
        allowed: bool, (K, K), or one table per edge or type. False forbids a pair
            ``[parent_label, child_label]``.

    Attributes:
        transitions: (K, K), (E, K, K), or (N, K, K) indexed by the child. Starts at zero.
        start: (K,), or (N, K) beside a table per edge; added at the roots. Starts at zero.

    Example:
        >>> crf = TreeCRF(5, parents=[-1, 0, 0, 1])
        >>> emissions, labels = torch.randn(8, 4, 5), torch.randint(5, (8, 4))
        >>> crf(emissions, labels).backward()
        >>> crf.decode(emissions).shape
        torch.Size([8, 4])
    """

    parents: Tensor | None
    label_counts: Tensor | None

    def __init__(
        self,
        num_labels: int | Counts,
        parents: Indices | None = None,
        *,
        shared_transitions: bool | None = None,
        num_edge_types: int | None = None,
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

        if shared_transitions is None:
            shared_transitions = tree is None or num_edge_types is not None
        self.shared_transitions, self.num_edge_types = shared_transitions, num_edge_types
        per_edge: Shape = ()
        if not shared_transitions:
            if nodes is None or num_edge_types is not None:
                reason = "the edges of a type share a table"
                if num_edge_types is None:
                    reason = (
                        "neither parents nor a count of labels per node gives the edges' number"
                    )
                raise ValueError(f"shared_transitions: expected True, since {reason}, got False")
            per_edge = (nodes,)
        tables, table = per_edge, (self.num_labels, self.num_labels)
        if num_edge_types is not None:
            check_count("num_edge_types", num_edge_types)
            tables = (num_edge_types,)
        self.transitions = nn.Parameter(torch.empty(*tables, *table, device=device, dtype=dtype))
        self.start = nn.Parameter(torch.empty(*per_edge, table[0], device=device, dtype=dtype))

        self._add_structure(tree, counts, allowed)
        self.reset_parameters()

    def _problem(  # type: ignore[override]
        self,
        emissions: Tensor,
        *,
        parents: Indices | None = None,
        mask: Tensor | None = None,
        edge_types: Indices | None = None,
    ) -> Problem:
        own_tree, counts = self._buffers["parents"], self._buffers["label_counts"]
        tree = own_tree if parents is None else parents
        if tree is None:
            raise ValueError("parents: expected a tree, since the module has none, got None")
        problem = self._make_problem(
            emissions, tree, edge_types, start=self.start, mask=mask, num_labels=counts
        )
        if tree is own_tree and emissions.shape[1] != own_tree.shape[0]:
            raise ValueError(
                f"emissions: expected the tree's {len(tree)} nodes, got {emissions.shape[1]}"
            )
        return problem

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Completes a module that version 0.1 pickled."""
        super().__setstate__(state)
        if "_given" in state:
            return
        self._given, self._constraint_shapes, self.num_edge_types = {}, {}, None
        self._add_structure(self.parents, self.label_counts, self.allowed)
        for name in self._given:
            self._restore(name)

    def _add_structure(
        self, tree: Tensor | None, counts: Tensor | None, allowed: Tensor | None
    ) -> None:
        self._add_buffer("parents", tree)
        self._add_buffer("label_counts", counts)
        per_node, table = counts if tree is None else tree, (self.num_labels, self.num_labels)
        count = self.num_edge_types or (per_node is not None and len(per_node))
        self._add_constraint("allowed", allowed, [table, (count, *table)] if count else [table])

    def extra_repr(self) -> str:
        nodes = "" if self.parents is None else f", nodes={len(self.parents)}"
        if self.num_edge_types is not None:
            return f"{self.num_labels}{nodes}, num_edge_types={self.num_edge_types}"
        return f"{self.num_labels}{nodes}, shared_transitions={self.shared_transitions}"


def _one_per_node(name: str, value: Any) -> Tensor:
    values = as_indices(name, value)
    if values.dim() != 1 or len(values) == 0:
        raise ValueError(f"{name}: expected one int per node, got shape {tuple(values.shape)}")
    if values.is_meta:
        raise ValueError(f"{name}: expected a list or a tensor with values, got a meta tensor")
    return values
