"""A problem's features in plainer terms, for the code that is written in torch ops.

Nothing here reads a value on the host, so all of it can be traced.
"""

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


def chain_leaves(problem: Problem) -> Tensor:
    """(batch, nodes): true at the node of each chain that gets the end scores."""
    present = present_nodes(problem)
    return present & ~follows_present(present, not problem.reverse)


def node_scores(problem: Problem, roots: Tensor) -> list[Tensor]:
    """The emissions and any start and end scores, by node, or 0 if absent. Ignores constraints."""
    terms = [problem.emissions]
    if problem.start is not None:
        terms.append(torch.where(roots[..., None], problem.start, 0))
    if problem.end is not None:
        terms.append(torch.where(chain_leaves(problem)[..., None], problem.end, 0))
    if problem.num_labels is not None:
        label = torch.arange(problem.emissions.shape[2], device=roots.device)
        terms = [
            term.masked_fill(label >= problem.num_labels[:, None], -math.inf) for term in terms
        ]
    if problem.mask is not None:
        terms = [term.masked_fill(~problem.mask[..., None], 0) for term in terms]
    return terms


def gather_tables(problem: Problem) -> Problem:
    """Gives each edge its own table. An edge type out of range gets a table of NaN."""
    types, tables = problem.edge_types, problem.transitions
    if types is None:
        return problem
    in_range = types.clamp(0, tables.shape[0] - 1)
    tables = torch.where((types == in_range)[..., None, None], tables[in_range], math.nan)
    return problem._replace(transitions=tables, edge_types=None)
