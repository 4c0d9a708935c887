"""The tree CRF in plain PyTorch, a level at a time: the definition that the kernels must match.

It works in log space and in float64, and is differentiable any number of times.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fastconvlstm.ops.crf.checks import check_labels, node_depths, read_parents
from fastconvlstm.ops.crf.problem import UNKNOWN_LABEL, Gradients, Problem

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
        if torch.jit.is_tracing():
            raise RuntimeError(
                "a tree CRF cannot be traced, since a trace would fix the tree's levels for good; "
                "use torch.compile or torch.export"
            )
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
        parents = (self.positions[parents] - firsts[depths - 1])[self.order]
        self.widths = widths.tolist()
        by_level = [tables] * len(self.widths)
        if tables.dim() > 2:
            by_level = list(tables[..., self.order, :, :].split(self.widths, -3))
        parts = self.cut(scores), by_level, self.cut(linked), parents.split(self.widths)
        self.levels = [_Level(*level) for level in zip(*parts, strict=True)]

    def cut(self, by_node: Tensor) -> list[Tensor]:
        """Cuts a tensor of shape (batch, nodes, ...) into one per level."""
        if self.own_trees:
            by_node = by_node.flatten(0, 1)[None]
        return list(by_node[:, self.order].split(self.widths, 1))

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


def value(problem: Problem, reduction: str = "none") -> Tensor:
    """The loss of each sample, or its log-partition if there are no labels."""
    _, result = _Forest(problem).upward(_log_sum_exp)
    if problem.labels is not None:
        _, gold = _Forest(problem, clamp=True).upward(_log_sum_exp)
        loss = (result - gold).masked_fill((gold == -math.inf) & ~result.isnan(), math.inf)
        result = loss - loss.detach().clamp(max=0)  # Rounding must not make it negative.
    if reduction != "none":
        result = result.mean() if reduction == "mean" and len(result) > 0 else result.sum()
    return result.to(problem.emissions.dtype)


def _conditionals(level: _Level, beliefs: Tensor) -> Tensor:
    """The probability of a node's label given its parent's."""
    return _softmax(_pair_scores(level, beliefs))


def _downward(forest: _Forest, beliefs: list[Tensor]) -> list[Tensor]:
    found = [_softmax(beliefs[0])]
    for level, belief in zip(forest.levels[1:], beliefs[1:], strict=True):
        pairs = found[-1][:, level.parents, :, None] * _conditionals(level, belief)
        found.append(torch.where(level.linked[..., None], pairs.sum(-2), _softmax(belief)))
    return found


def _keep_live(forest: _Forest, totals: Tensor, by_node: Tensor) -> Tensor:
    """Zeroes absent nodes and impossible samples, and spreads NaN over its sample."""
    by_node = by_node.masked_fill(~(totals < math.inf)[:, None, None], math.nan)
    return by_node.masked_fill(~forest.present[..., None] | (totals == -math.inf)[:, None, None], 0)


def marginals(problem: Problem) -> Tensor:
    forest = _Forest(problem)
    beliefs, totals = forest.upward(_log_sum_exp)
    result = _keep_live(forest, totals, forest.join(_downward(forest, beliefs)))
    return result.to(problem.emissions.dtype)


def marginals_backward(problem: Problem, grad_marginals: Tensor) -> Gradients:
    """The gradients of marginals without autograd, which an op cannot use.

    Let a labelling's reward be the sum of `grad_marginals` over its labels. A score's gradient is
    the probability of its use, times how much its use raises the expected reward.
    """
    forest = _Forest(problem)
    levels = forest.levels
    beliefs, totals = forest.upward(_log_sum_exp)
    probabilities = _keep_live(forest, totals, forest.join(_downward(forest, beliefs)))
    found = forest.cut(probabilities)

    # The expected reward of each subtree, given its top node's label or given the parent's.
    rewards = forest.cut(grad_marginals.to(totals.dtype).masked_fill(probabilities == 0, 0))
    messages = [torch.zeros_like(reward) for reward in rewards]
    for depth in range(len(levels) - 1, 0, -1):
        level = levels[depth]
        expected = (_conditionals(level, beliefs[depth]) * rewards[depth][..., None, :]).sum(-1)
        messages[depth] = expected.masked_fill(~level.linked[..., None], 0)
        rewards[depth - 1] = rewards[depth - 1].index_add(1, level.parents, messages[depth])

    of_nodes: list[Tensor] = []
    of_pairs = []
    for depth, level in enumerate(levels):
        own, reward = found[depth], rewards[depth]
        as_root = own * (reward - (own * reward).sum(-1, keepdim=True))
        pairs = own.new_zeros(*own.shape, own.shape[-1])
        if depth > 0:
            above = found[depth - 1][:, level.parents, :, None]
            gains = above * (reward[..., None, :] - messages[depth][..., None])
            pairs = of_nodes[-1][:, level.parents, :, None] + gains
            pairs = pairs * _conditionals(level, beliefs[depth])
            pairs = pairs.masked_fill(~level.linked[..., None, None], 0)
        of_nodes.append(torch.where(level.linked[..., None], pairs.sum(-2), as_root))
        of_pairs.append(pairs)

    emissions, transitions, start = problem[:3]
    of_emissions = _keep_live(forest, totals, forest.join(of_nodes))
    of_roots = of_emissions.masked_fill(~forest.roots[..., None], 0)
    return Gradients(
        _sum_like(of_emissions, emissions),
        _sum_like(forest.join(of_pairs), transitions),
        None if start is None else _sum_like(of_roots, start),
    )


def _sum_like(gradient: Tensor, scores: Tensor) -> Tensor:
    return gradient.sum_to_size(scores.shape).to(scores.dtype).contiguous()


@torch.no_grad()
def decode(problem: Problem) -> Tensor:
    forest = _Forest(problem)
    beliefs, totals = forest.upward(_max)
    found = [beliefs[0].argmax(-1)]
    for level, belief in zip(forest.levels[1:], beliefs[1:], strict=True):
        best = _pair_scores(level, belief).argmax(-1)
        found.append(best.gather(-1, found[-1][:, level.parents, None])[..., 0])
    return forest.join(found).masked_fill(~(forest.present & totals.isfinite()[:, None]), -1)
