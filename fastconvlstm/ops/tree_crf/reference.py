"""The tree CRF in plain PyTorch, a level at a time: the definition that the kernels must match.

It works in log space and in float64, and is differentiable any number of times.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fastconvlstm.ops.tree_crf.checks import check_labels, node_depths, read_parents
from fastconvlstm.ops.tree_crf.problem import UNKNOWN_LABEL, Problem

Reduce = Callable[[Tensor], Tensor]


class _Level(NamedTuple):
    """The nodes at one depth."""

    scores: Tensor  # (batch, nodes, labels)
    tables: Tensor  # Broadcasts to (batch, nodes, labels, labels).
    linked: Tensor  # (batch, nodes): is the edge to the parent there?
    parents: Tensor  # (nodes,): positions in the level above.


def _log_sum_exp(scores: Tensor) -> Tensor:
    """Unlike torch's, its derivatives at a row of -inf are zero and not NaN."""
    empty = (scores == -math.inf).all(-1)
    return scores.masked_fill(empty[..., None], 0).logsumexp(-1).masked_fill(empty, -math.inf)


def _softmax(scores: Tensor) -> Tensor:
    empty = (scores == -math.inf).all(-1, keepdim=True)
    return scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)


def _max(scores: Tensor) -> Tensor:
    return scores.amax(-1)


class _Forest:
    """A problem cut into levels. Per-sample trees become one forest in a batch of one."""

    def __init__(self, problem: Problem, clamp: bool = False) -> None:
        batch, nodes, size = problem.emissions.shape
        self.shape = (batch, nodes)
        device = problem.emissions.device
        dtype = torch.float32 if device.type == "mps" else torch.float64
        parents = read_parents(problem)
        depths = node_depths(parents)
        check_labels(problem)

        present = problem.mask
        if present is None:
            present = torch.ones(self.shape, dtype=torch.bool, device=device)
        parent_present = present.gather(1, parents.clamp(min=0).expand(self.shape))
        linked = present & parent_present & (parents >= 0)
        self.present, self.roots = present, present & ~linked

        scores = problem.emissions.to(dtype)
        if problem.start is not None:
            scores = scores + torch.where(self.roots[..., None], problem.start.to(dtype), 0)
        label = torch.arange(size, device=device)
        if problem.num_labels is not None:
            scores = scores.masked_fill(label >= problem.num_labels[:, None], -math.inf)
        if clamp and problem.labels is not None:
            given = problem.labels[..., None]
            scores = scores.masked_fill((given != UNKNOWN_LABEL) & (given != label), -math.inf)
        scores = scores.masked_fill(~present[..., None], 0)

        tables = problem.transitions.to(dtype)
        if parents.dim() == 2:
            parents = (parents + nodes * torch.arange(batch, device=device)[:, None]).flatten()
            depths, linked = depths.flatten(), linked.reshape(1, -1)
            scores = scores.flatten(0, 1)[None]
            if tables.dim() > 2:
                tables = tables.expand(batch, nodes, size, size).flatten(0, 1)

        order = depths.argsort(stable=True)
        self.positions = order.argsort()
        widths = depths.bincount(minlength=1)
        firsts = widths.cumsum(0) - widths
        parents = (self.positions[parents] - firsts[depths - 1])[order]
        sizes = widths.tolist()
        self.levels = [
            _Level(*parts)
            for parts in zip(
                scores[:, order].split(sizes, 1),
                tables[..., order, :, :].split(sizes, -3)
                if tables.dim() > 2
                else [tables] * len(sizes),
                linked[:, order].split(sizes, 1),
                parents.split(sizes),
                strict=True,
            )
        ]

    def join(self, by_level: list[Tensor]) -> Tensor:
        """Puts one tensor per level back in the shape (batch, nodes, ...)."""
        joined = torch.cat(by_level, 1)[:, self.positions]
        return joined.reshape(*self.shape, *joined.shape[2:])

    def upward(self, reduce: Reduce) -> tuple[list[Tensor], Tensor]:
        """The score of each subtree given its top node's label, and each sample's total."""
        beliefs = [level.scores for level in self.levels]
        for depth in range(len(beliefs) - 1, 0, -1):
            level = self.levels[depth]
            messages = reduce(_pair_scores(level, beliefs[depth]))
            messages = messages.masked_fill(~level.linked[..., None], 0)
            beliefs[depth - 1] = beliefs[depth - 1].index_add(1, level.parents, messages)
        totals = reduce(self.join(beliefs)).masked_fill(~self.roots, 0).sum(1)
        return beliefs, totals.masked_fill(totals == -math.inf, -math.inf)  # Stops the gradient.


def _pair_scores(level: _Level, beliefs: Tensor) -> Tensor:
    """By parent's and child's label. A node without an edge sees a table of zeros."""
    return torch.where(level.linked[..., None, None], level.tables, 0) + beliefs[..., None, :]


def value(problem: Problem) -> Tensor:
    """The loss of each sample, or its log-partition if there are no labels."""
    _, result = _Forest(problem).upward(_log_sum_exp)
    if problem.labels is not None:
        _, gold = _Forest(problem, clamp=True).upward(_log_sum_exp)
        loss = (result - gold).masked_fill((gold == -math.inf) & ~result.isnan(), math.inf)
        result = loss - loss.detach().clamp(max=0)  # Rounding must not make it negative.
    return result.to(problem.emissions.dtype)


def marginals(problem: Problem) -> Tensor:
    forest = _Forest(problem)
    beliefs, totals = forest.upward(_log_sum_exp)
    found = [_softmax(beliefs[0])]
    for level, belief in zip(forest.levels[1:], beliefs[1:], strict=True):
        pairs = found[-1][:, level.parents, :, None] * _softmax(_pair_scores(level, belief))
        found.append(torch.where(level.linked[..., None], pairs.sum(-2), _softmax(belief)))
    result = forest.join(found).masked_fill(totals.isnan()[:, None, None], math.nan)
    counts = forest.present & (totals != -math.inf)[:, None]
    return result.masked_fill(~counts[..., None], 0).to(problem.emissions.dtype)


@torch.no_grad()
def decode(problem: Problem) -> Tensor:
    forest = _Forest(problem)
    beliefs, totals = forest.upward(_max)
    found = [beliefs[0].argmax(-1)]
    for level, belief in zip(forest.levels[1:], beliefs[1:], strict=True):
        best = _pair_scores(level, belief).argmax(-1)
        found.append(best.gather(-1, found[-1][:, level.parents, None])[..., 0])
    return forest.join(found).masked_fill(~(forest.present & totals.isfinite()[:, None]), -1)
