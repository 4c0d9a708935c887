"""The CRF as a careful user would write it in PyTorch: a level at a time, multiplying exponentials.

It has two advantages over ours: a fixed tree's levels are found before the clock starts, and it
checks nothing and does not guard against underflow or -inf.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bench.tree_crf.case import UNKNOWN, Tensors
from bench.tree_crf.scores import as_forest, node_depths

# Decoding adds tables to scores in pieces of this many values, which stay in a CPU's cache.
PIECE = {"cpu": 2**19, "cuda": 2**28}
# It stands for -inf, with which the gradient of `logsumexp` would be NaN.
FORBIDDEN = -1e4


class Levels:
    """Scores are (nodes, batch, labels), or with `batch_last` (nodes, labels, batch), which suits
    few labels. Per-sample trees and tables become one forest in a batch of one."""

    def __init__(self, tensors: Tensors, batch_last: bool) -> None:
        self.tensors = tensors
        self.axis = 1 if batch_last else 2
        batch, nodes, _ = tensors.emissions.shape
        parents, device = tensors.parents, tensors.parents.device
        self.flat = parents.dim() == 2 or tensors.transitions.dim() == 4
        if self.flat:
            parents = as_forest(parents, batch)
        depths = node_depths(parents)
        if tensors.mask is None:
            order = depths.argsort(stable=True)
        else:
            present = tensors.mask.flatten().nonzero()[:, 0]
            order = present[depths[present].argsort(stable=True)]
        positions = torch.empty_like(depths)
        positions[order] = torch.arange(len(order), device=device)
        widths = depths[order].bincount()
        self.order, self.widths = order, widths.tolist()
        self.in_order = not self.flat and order.equal(torch.arange(nodes, device=device))
        self.is_chain = self.in_order and len(self.widths) == nodes
        self.roots = self.widths[0]
        self.parents = positions[parents[order[self.roots :]]]
        within_level = self.parents - (widths.cumsum(0) - widths)[depths[order[self.roots :]] - 1]
        self.level_parents: Sequence[Any] = (None, *within_level.split(self.widths[1:]))
        edges = order[self.roots :]
        self.tables = edges % nodes if tensors.transitions.dim() == 3 else edges

    def _by_node(self, values: Tensor) -> Tensor:
        values = values.flatten(0, 1)[:, None] if self.flat else values.transpose(0, 1)
        return values if self.in_order else values.index_select(0, self.order)

    def _scores(self) -> tuple[Tensor, Tensor]:
        emissions, tables = self._by_node(self.tensors.emissions), self.tensors.transitions
        return emissions, tables if tables.dim() == 2 else tables.flatten(0, -3)

    def _split(self, emissions: Tensor) -> list[Tensor]:
        beliefs = list(emissions.transpose(2, self.axis).contiguous().split(self.widths))
        start = self.tensors.start
        beliefs[0] = beliefs[0] + (start if self.axis == 2 else start[:, None])
        return beliefs

    def _split_tables(self, tables: Tensor) -> Sequence[Any]:
        if tables.dim() == 2:
            return [tables] * len(self.widths)
        return (None, *tables.index_select(0, self.tables).split(self.widths[1:]))

    def _receive(self, beliefs: list[Tensor], depth: int, messages: Tensor) -> None:
        above = beliefs[depth - 1]
        if len(above) == 1:
            beliefs[depth - 1] = above + (messages if len(messages) == 1 else messages.sum(0))
        else:
            beliefs[depth - 1] = above.index_add(0, self.level_parents[depth], messages)

    def _weights(self, tables: Tensor) -> Tensor:
        return tables.exp() if self.axis == 1 else tables.exp().mT

    def _messages(self, weights: Tensor, beliefs: Tensor) -> Tensor:
        return (weights @ beliefs.exp() if self.axis == 1 else beliefs.exp() @ weights).log()

    def _log_partitions(self, emissions: Tensor, tables: Tensor) -> Tensor:
        weights = self._weights(tables)
        if self.is_chain:
            return self._along_chain(emissions, weights)
        beliefs, by_level = self._split(emissions), self._split_tables(weights)
        tops = []
        for depth in range(len(beliefs) - 1, 0, -1):
            top = beliefs[depth].detach().amax(self.axis, keepdim=True)
            self._receive(beliefs, depth, self._messages(by_level[depth], beliefs[depth] - top))
            tops.append(top)
        roots = beliefs[0].logsumexp(self.axis)
        by_node = torch.cat([roots, *(top.squeeze(self.axis) for top in reversed(tops))])
        if not self.flat:
            return by_node.sum(0)
        batch, nodes = self.tensors.labels.shape
        return by_node.new_zeros(batch).index_add(0, self.order // nodes, by_node[:, 0])

    def _along_chain(self, emissions: Tensor, weights: Tensor) -> Tensor:
        """The same with one node a level, in the fewest operations."""
        axis = self.axis - 1
        by_node = emissions.transpose(2, self.axis).contiguous().unbind()
        tables = [weights] * len(by_node) if weights.dim() == 2 else weights.unbind()
        belief, tops = by_node[-1], []
        for scores, table in zip(by_node[-2::-1], tables[:0:-1], strict=True):
            tops.append(belief.detach().amax(axis, keepdim=True))
            own = (belief - tops[-1]).exp()
            belief = scores + (own.mm(table) if axis else table.mm(own)).log()
        start = self.tensors.start if axis else self.tensors.start[:, None]
        return (belief + start).logsumexp(axis) + torch.cat(tops, axis).sum(axis)

    def log_partition(self) -> Tensor:
        return self._log_partitions(*self._scores())

    def marginals(self, create_graph: bool = False) -> Tensor:
        total = self.log_partition().sum()
        return torch.autograd.grad(total, self.tensors.emissions, create_graph=create_graph)[0]

    def loss(self) -> Tensor:
        emissions, tables = self._scores()
        score = self._partial_score if self.tensors.has_unknown_labels else self._score
        gold = score(emissions, tables, self._by_node(self.tensors.labels))
        return (self._log_partitions(emissions, tables).sum() - gold) / len(self.tensors.labels)

    def _partial_score(self, emissions: Tensor, tables: Tensor, labels: Tensor) -> Tensor:
        every_label = torch.arange(emissions.shape[2], device=labels.device)
        is_other = (labels[..., None] != every_label) & (labels[..., None] != UNKNOWN)
        return self._log_partitions(emissions.masked_fill(is_other, FORBIDDEN), tables).sum()

    def _score(self, emissions: Tensor, tables: Tensor, labels: Tensor) -> Tensor:
        size = emissions.shape[2]
        pairs = labels.index_select(0, self.parents) * size + labels[self.roots :]
        if tables.dim() == 3:
            pairs += self.tables[:, None] * size**2
        gold = emissions.gather(2, labels[..., None]).sum()
        gold = gold + tables.flatten().gather(0, pairs.flatten()).sum()
        return gold + self.tensors.start.gather(0, labels[: self.roots].flatten()).sum()

    def _best_messages(self, tables: Tensor, beliefs: Tensor) -> Tensor:
        size = tables.shape[-1]
        count = max(PIECE[beliefs.device.type] // (beliefs[0].numel() * size), 1)
        if len(beliefs) > count:
            pieces = zip(
                tables.expand(len(beliefs), size, size).split(count),
                beliefs.split(count),
                strict=True,
            )
            return torch.cat([self._best_messages(*piece) for piece in pieces])
        if self.axis == 1:
            return (tables[..., None] + beliefs[:, None]).amax(2)
        return (tables[..., None, :, :] + beliefs[:, :, None]).amax(3)

    def decode(self) -> Tensor:
        """Searches one row of each table again, since `amax` is much quicker than `max`."""
        emissions, all_tables = self._scores()
        beliefs, tables = self._split(emissions), self._split_tables(all_tables)
        for depth in range(len(beliefs) - 1, 0, -1):
            self._receive(beliefs, depth, self._best_messages(tables[depth], beliefs[depth]))
        found = [beliefs[0].max(self.axis).indices]
        for depth in range(1, len(beliefs)):
            above, table = found[-1], tables[depth]
            if len(above) > 1:
                above = above.index_select(0, self.level_parents[depth])
            if table.dim() == 2:
                rows = table[above]
            else:
                rows = table.gather(1, above[..., None].expand(len(table), -1, table.shape[2]))
            found.append((rows + beliefs[depth].transpose(2, self.axis)).max(2).indices)
        by_node = torch.cat(found)
        if self.in_order:
            return by_node.T
        shape = self.tensors.labels.shape
        if self.flat:
            padded = by_node.new_full([shape.numel()], -1)
            return padded.index_copy_(0, self.order, by_node[:, 0]).view(shape)
        return torch.empty_like(by_node).index_copy_(0, self.order, by_node).T


class LogSpaceLevels(Levels):
    """Sums with `logsumexp`, which cannot underflow but takes an exponential for each pair."""

    def __init__(self, tensors: Tensors) -> None:
        super().__init__(tensors, batch_last=False)
        self.is_chain = False  # The shortcut for chains multiplies exponentials.

    def _weights(self, tables: Tensor) -> Tensor:
        return tables.clamp_min(FORBIDDEN)

    def _messages(self, weights: Tensor, beliefs: Tensor) -> Tensor:
        return (weights[..., None, :, :] + beliefs[:, :, None]).logsumexp(3)
