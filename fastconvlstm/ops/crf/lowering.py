"""Rewrites a problem's features in plainer terms, with torch ops that never wait for a device."""

import math

import torch
from torch import Tensor

from fastconvlstm.ops.crf.problem import Problem


def apply_constraints(problem: Problem) -> Problem:
    """Puts -inf in the scores that are not allowed."""

    def limit(scores: Tensor | None, allowed: Tensor | None) -> Tensor | None:
        if scores is None or allowed is None:
            return scores
        return torch.where(allowed, scores, -math.inf)

    return problem._replace(
        transitions=limit(problem.transitions, problem.allowed),  # type: ignore[arg-type]
        start=limit(problem.start, problem.allowed_start),
        end=limit(problem.end, problem.allowed_end),
        allowed=None,
        allowed_start=None,
        allowed_end=None,
    )


def present_nodes(problem: Problem) -> Tensor:
    """The mask, also where none was given."""
    if problem.mask is not None:
        return problem.mask
    return problem.emissions.new_ones(problem.emissions.shape[:2], dtype=torch.bool)


def linked_nodes(problem: Problem) -> Tensor:
    """(batch, nodes): whether a node is present and has a parent that is."""
    present, parents = present_nodes(problem), problem.parents
    if parents is None:
        return present & follows_present(present, problem.reverse)
    above = parents.clamp(0, max(present.shape[1] - 1, 0)).expand_as(present)
    return present & present.gather(1, above) & (parents >= 0)


def follows_present(present: Tensor, reverse: bool) -> Tensor:
    """Whether a chain has a present node before each node, or after it if `reverse`."""
    so_far = present.cumsum(1)
    return so_far < so_far[:, -1:] if reverse else so_far > present


def add_end_scores(problem: Problem) -> Problem:
    """Moves a chain's end scores into the emissions of its leaf. Constraints must be applied."""
    if problem.end is None:
        return problem
    present = present_nodes(problem)
    is_leaf = present & ~follows_present(present, not problem.reverse)
    emissions = problem.emissions + torch.where(is_leaf[..., None], problem.end, 0)
    return problem._replace(emissions=emissions, end=None)


def node_scores(problem: Problem, roots: Tensor) -> Tensor:
    """All that a label scores apart from its edges, or 0 at an absent node."""
    scores = add_end_scores(problem).emissions
    if problem.start is not None:
        scores = scores + torch.where(roots[..., None], problem.start, 0)
    if problem.num_labels is not None:
        label = torch.arange(scores.shape[2], device=scores.device)
        scores = scores.masked_fill(label >= problem.num_labels[:, None], -math.inf)
    return scores if problem.mask is None else scores.masked_fill(~problem.mask[..., None], 0)


def chain_as_tree(problem: Problem) -> Problem:
    """Gives a chain explicit parents, which skip the holes in its mask."""
    if problem.parents is not None:
        return problem
    problem = add_end_scores(apply_constraints(problem))
    nodes, mask = problem.emissions.shape[1], problem.mask
    node = torch.arange(nodes, device=problem.emissions.device)
    parents = node - 1
    if mask is not None:
        after_present = (mask.flip(1) if problem.reverse else mask).roll(1, 1)
        parents = torch.where(after_present, parents, -1).cummax(1).values
    if problem.reverse:
        parents = torch.where(parents < 0, -1, nodes - 1 - parents).flip(-1)
    return problem._replace(parents=parents, reverse=False)


def gather_tables(problem: Problem) -> Problem:
    """Gives each edge its own table. An edge type out of range gets a table of NaN."""
    types, tables = problem.edge_types, problem.transitions
    if types is None:
        return problem
    in_range = types.clamp(0, tables.shape[0] - 1)
    tables = torch.where((types == in_range)[..., None, None], tables[in_range], math.nan)
    return problem._replace(transitions=tables, edge_types=None)


def restrict_to_label_sets(problem: Problem) -> Problem:
    """The problem whose only labellings are the gold ones."""
    assert problem.label_sets is not None
    emissions = torch.where(problem.label_sets, problem.emissions, -math.inf)
    return problem._replace(emissions=emissions, label_sets=None)


def loss_from_totals(log_partition: Tensor, gold: Tensor) -> Tensor:
    """Their difference, which is inf and has no gradient where the gold labels are forbidden."""
    forbidden = (gold == -math.inf) & ~log_partition.isnan()
    loss = (log_partition - gold).masked_fill(forbidden, math.inf)
    return loss - loss.detach().clamp(max=0)  # Rounding must not make it negative.


def reduce_losses(losses: Tensor, reduction: str) -> Tensor:
    """The mean of no losses is 0."""
    if reduction == "none":
        return losses
    return losses.sum() / torch.sym_max(losses.shape[0], 1) if reduction == "mean" else losses.sum()
