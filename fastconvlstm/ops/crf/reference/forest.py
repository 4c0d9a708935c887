"""A problem cut into levels of equal depth, and the passes over them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastconvlstm.ops.crf import lowering
from fastconvlstm.ops.crf.checks import check_indices, node_depths, read_parents
from fastconvlstm.ops.crf.problem import Gradients, Problem

# From a depth and its nodes' scores given their parents' labels, (batch, nodes, draws, labels).
Choose = Callable[[int, Tensor], Tensor]

_HUGE = 2.0**12  # Beside a smaller score, float64 keeps the others to 1e-12.


class Ascent(NamedTuple):
    """What an upward pass finds. A sample's whole score is its total plus its offsets."""

    pair_scores: list[Tensor]  # By level: a subtree's by parent's and own label, up to a constant.
    totals: Tensor  # (batch,)
    offsets: Tensor  # (batch, any number)


class Level(NamedTuple):
    """The nodes at one depth."""

    tables: Tensor  # Broadcasts to (batch, nodes, labels, labels).
    linked: Tensor  # (batch, nodes): does a message go to the parent?
    parents: Tensor  # (nodes,): positions in the level above.


class Forest:
    """A problem cut into levels. Per-sample trees become one forest in a batch of one.

    Attributes:
        scores: The emissions, (batch, nodes, labels).
        present, has_edge: (batch, nodes), bool.
    """

    def __init__(self, problem: Problem) -> None:
        if torch.jit.is_tracing():
            raise RuntimeError(
                "a CRF cannot be traced, since a trace would fix its nodes for good; "
                "use torch.compile, torch.export or torch.onnx.export(dynamo=True)"
            )
        if torch.compiler.is_compiling() and torch.onnx.is_in_onnx_export():
            raise RuntimeError("of a CRF's queries, only the decoding of a chain exports to ONNX")
        batch, nodes, size = problem.emissions.shape
        self.shape = (batch, nodes)
        device = problem.emissions.device
        dtype = torch.float32 if device.type == "mps" else torch.float64

        # The levels of a chain ignore its mask, so that torch.vmap can map over masks.
        is_chain = problem.parents is None
        parents = read_parents(problem)
        if parents is None:
            depths = torch.arange(nodes, device=device)
            parents = depths + 1 if problem.reverse else depths - 1
            depths = depths.flip(0) if problem.reverse else depths
        else:
            depths = node_depths(parents)
        check_indices(problem)

        self.present = present = lowering.present_nodes(problem)
        self.has_edge = linked = lowering.linked_nodes(problem)

        scores = {name: getattr(problem, name) for name in Gradients._fields}
        precise = {name: each.to(dtype) for name, each in scores.items() if each is not None}
        problem = lowering.apply_constraints(problem._replace(**precise))
        self.scores, *self.boundaries = lowering.node_scores(problem, present & ~linked)
        self.has_huge = any(map(_has_huge, (self.scores, *self.boundaries, problem.transitions)))

        tables = lowering.gather_tables(problem).transitions
        if is_chain and problem.mask is not None:  # A hole passes its parent's label on.
            copy_label = torch.eye(size, dtype=dtype, device=device).log()
            tables = torch.where(present[..., None, None], tables, copy_label)
            linked = lowering.follows_present(present, problem.reverse)

        self.own_trees = parents.dim() == 2
        if self.own_trees:
            parents = (parents + nodes * torch.arange(batch, device=device)[:, None]).flatten()
            depths = depths.flatten()
            if tables.dim() > 2:
                tables = tables.expand(batch, nodes, size, size).flatten(0, 1)

        self.order = depths.argsort(stable=True)
        self.positions = self.order.argsort()
        widths = depths.bincount(minlength=1)
        firsts = widths.cumsum(0) - widths
        parents = torch.where(depths > 0, parents, 0)
        parents = (self.positions[parents] - firsts[depths - 1])[self.order]
        self.widths = widths.tolist()
        by_level = [tables] * len(self.widths)
        if tables.dim() > 2:
            by_level = list(tables[..., self.order, :, :].split(self.widths, -3))
        parts = by_level, self.cut(linked), parents.split(self.widths)
        self.levels = [Level(*level) for level in zip(*parts, strict=True)]

    def cut(self, by_node: Tensor) -> list[Tensor]:
        """Cuts a tensor of shape (batch, nodes, ...) into one per level."""
        if self.own_trees:
            by_node = by_node.flatten(0, 1)[None]
        return list(by_node[:, self.order].split(self.widths, 1))

    def join(self, by_level: list[Tensor]) -> Tensor:
        """Puts one tensor per level back in the shape (batch, nodes, ...)."""
        joined = torch.cat(by_level, 1)[:, self.positions]
        return joined.reshape(*self.shape, *joined.shape[2:])

    def upward(self, reduce: Callable[[Tensor], Tensor], scores: Tensor) -> Ascent:
        """Sum-product or max-product, as `reduce` says, from the leaves to the roots.

        Each node's scores are taken relative to their largest, so that a huge one cannot swallow
        what is added to it. But the rest of the tree may forbid that label, and then it would
        swallow the others. So beside huge scores, the best labelling gives the origins instead.
        """
        anchors = None
        if self.has_huge:
            rough = self._ascend(largest, scores.detach(), None)
            anchors = self.best_labels(rough.pair_scores)
        return self._ascend(reduce, scores, anchors)

    def _ascend(
        self, reduce: Callable[[Tensor], Tensor], scores: Tensor, anchors: Tensor | None
    ) -> Ascent:
        scores, offsets = _centre(scores, anchors)
        for boundary in self.boundaries:
            centred, origins = _centre(boundary, anchors)
            scores, offsets = scores + centred, torch.cat([offsets, origins], 1)
        beliefs = self.cut(scores)
        best: list[Any] = [None] * len(beliefs) if anchors is None else self.cut(anchors)
        pairs, shares, table_offsets = [], [], []
        for depth in reversed(range(len(self.levels))):
            level = self.levels[depth]
            belief, offset = _centre(beliefs[depth], best[depth])
            # A node without an edge sees a table of zeros.
            tables = torch.where(level.linked[..., None, None], level.tables, 0)
            if anchors is not None:
                above = best[depth - 1][:, level.parents] if depth > 0 else 0
                flat, origins = _centre(tables.flatten(2), above * belief.shape[2] + best[depth])
                tables = flat.view_as(tables)
                table_offsets.append(origins)
            pairs.append(tables + belief[..., None, :])
            messages = reduce(pairs[-1])
            # Without an edge all of a node's messages are equal, and go into the total.
            shares.append(offset + messages[..., 0].masked_fill(level.linked, 0))
            if depth > 0:
                messages = messages.masked_fill(~level.linked[..., None], 0)
                beliefs[depth - 1] = beliefs[depth - 1].index_add(1, level.parents, messages)
        counted = self.join([level.linked for level in self.levels]) | self.present
        totals = self.join(shares[::-1]).masked_fill(~counted, 0).sum(1)
        totals = totals.masked_fill(totals == -math.inf, -math.inf)  # Stops gradients.
        if table_offsets:
            offsets = torch.cat([offsets, self.join(table_offsets[::-1])], 1)
        return Ascent(pairs[::-1], totals, offsets)

    def descend(self, pair_scores: list[Tensor], draws: int, choose: Choose) -> Tensor:
        """Labels the nodes from the roots down, (batch, nodes, draws)."""
        found: list[Tensor] = []
        for depth, (level, scores) in enumerate(zip(self.levels, pair_scores, strict=True)):
            if depth == 0:
                rows = scores[:, :, :1].expand(-1, -1, draws, -1)
            else:
                rows = scores.take_along_dim(found[-1][:, level.parents, :, None], 2)
            found.append(choose(depth, rows))
        return self.join(found)

    def best_labels(self, pair_scores: list[Tensor]) -> Tensor:
        """(batch, nodes, 1), from what max-product leaves."""
        return self.descend(pair_scores, 1, lambda _, rows: rows.argmax(-1))


def largest(scores: Tensor) -> Tensor:
    return scores.amax(-1)


def _has_huge(scores: Tensor) -> bool:
    is_huge = scores.detach().nan_to_num(0, 0, 0).abs() > _HUGE
    return bool(torch.func.debug_unwrap(is_huge).any())  # Under vmap, only this shows the values.


def _centre(scores: Tensor, anchors: Tensor | None) -> tuple[Tensor, Tensor]:
    """Subtracts from each row the score of its label in `anchors`, or else its largest."""
    values = scores.detach()
    origins = largest(values) if anchors is None else values.gather(-1, anchors)[..., 0]
    origins = origins.nan_to_num(0, 0, 0)
    return scores - origins[..., None], origins
