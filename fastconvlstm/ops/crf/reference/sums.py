"""The queries that sum over labellings."""

import math

import torch
from torch import Tensor

from fastconvlstm.ops.crf.problem import UNKNOWN_LABEL, Problem
from fastconvlstm.ops.crf.reference.forest import Forest


def log_sum_exp(scores: Tensor) -> Tensor:
    """Unlike torch's, its derivatives at a row of -inf are zero and not NaN."""
    empty = (scores == -math.inf).all(-1)
    return scores.masked_fill(empty[..., None], 0).logsumexp(-1).masked_fill(empty, -math.inf)


def softmax(scores: Tensor) -> Tensor:
    """A row of -inf gives zeros."""
    empty = (scores == -math.inf).all(-1, keepdim=True)
    return scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)


def value(problem: Problem, reduction: str = "none") -> Tensor:
    """The loss of each sample, or its log-partition if there are no gold labels."""
    forest = Forest(problem)
    _, totals, offsets = forest.upward(log_sum_exp, forest.scores)
    is_gold = problem.label_sets
    if problem.labels is not None:
        given = problem.labels[..., None]
        label = torch.arange(forest.scores.shape[2], device=given.device)
        is_gold = (given == UNKNOWN_LABEL) | (given == label)
    if is_gold is None:
        result = totals + offsets.sum(1)
    else:
        gold_scores = forest.scores.masked_fill(forest.present[..., None] & ~is_gold, -math.inf)
        _, gold, gold_offsets = forest.upward(log_sum_exp, gold_scores)
        loss = totals - gold + (offsets - gold_offsets).sum(1)  # Equal huge offsets cancel exactly.
        loss = loss.masked_fill((gold == -math.inf) & ~totals.isnan(), math.inf)
        result = loss - loss.detach().clamp(max=0)  # Rounding must not make it negative.
    if reduction != "none":
        result = result.mean() if reduction == "mean" and len(result) > 0 else result.sum()
    return result.to(problem.emissions.dtype)


class _Distribution:
    """The upward and the downward pass, whose results are lists by level."""

    def __init__(self, problem: Problem) -> None:
        self.dtype = problem.emissions.dtype
        self.forest = forest = Forest(problem)
        self.pair_scores, self.totals, _ = forest.upward(log_sum_exp, forest.scores)
        self.pairs: list[Tensor] = []  # The probability of each parent's and child's label.
        self.nodes: list[Tensor] = []
        for level, scores in zip(forest.levels, self.pair_scores, strict=True):
            # A node without an edge has equal rows, so any distribution can stand for its parent.
            above = torch.full_like(scores[..., 0], 1 / scores.shape[-1])
            if self.nodes:
                above = self.nodes[-1][:, level.parents].where(level.linked[..., None], above)
            self.pairs.append(above[..., None] * softmax(scores))
            self.nodes.append(self.pairs[-1].sum(-2))

    def gather(self, by_level: list[Tensor], kept: Tensor) -> Tensor:
        """Zeroes all but the `kept` nodes of possible samples, and spreads NaN over its sample."""
        by_node = self.forest.join(by_level)
        trailing = (..., *[None] * (by_node.dim() - 2))
        totals = self.totals[:, None]
        by_node = by_node.masked_fill(~(totals < math.inf)[trailing], math.nan)
        return by_node.masked_fill((~kept | (totals == -math.inf))[trailing], 0)


def marginals(problem: Problem) -> Tensor:
    found = _Distribution(problem)
    return found.gather(found.nodes, found.forest.present).to(found.dtype)


def pair_marginals(problem: Problem) -> Tensor:
    found = _Distribution(problem)
    return found.gather(found.pairs, found.forest.has_edge).to(found.dtype)


def entropy(problem: Problem) -> Tensor:
    """By the chain rule, the sum of each label's entropy given its parent's."""
    found = _Distribution(problem)
    terms = []
    for scores, pairs in zip(found.pair_scores, found.pairs, strict=True):
        forbidden = scores == -math.inf
        empty = forbidden.all(-1, keepdim=True)
        surprise = -scores.masked_fill(empty, 0).log_softmax(-1).masked_fill(forbidden, 0)
        terms.append((pairs * surprise).sum((-2, -1)))
    return found.gather(terms, found.forest.present).sum(1).to(found.dtype)
