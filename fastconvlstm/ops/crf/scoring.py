"""The scores of given labellings. They are a few gathers, so every back end shares this code."""

import math

import torch
from torch import Tensor

from fastconvlstm.ops.arguments import check_tensor
from fastconvlstm.ops.crf import lowering
from fastconvlstm.ops.crf.checks import check_problem, check_values, promote_scores, refuse
from fastconvlstm.ops.crf.inputs import accelerator_of, as_indices
from fastconvlstm.ops.crf.problem import Problem


def score(problem: Problem, labels: Tensor) -> Tensor:
    """From labels (batch, [draws,] nodes) to scores (batch, [draws]).

    An index out of range is an error where looking costs no wait, and otherwise gives NaN.
    """
    problem = promote_scores(problem)
    check_problem(problem)
    emissions = problem.emissions
    batch, nodes, size = emissions.shape
    labels = as_indices("labels", labels, accelerator_of(emissions))
    check_tensor("labels", labels, emissions.device)
    if labels.dim() not in (2, 3) or (labels.shape[0], labels.shape[-1]) != (batch, nodes):
        raise ValueError(
            f"labels: expected shape {(batch, nodes)} or ({batch}, labellings, {nodes}), "
            f"got {tuple(labels.shape)}"
        )
    given = labels if labels.dim() == 3 else labels[:, None]
    present = lowering.present_nodes(problem)[:, None]
    # The other queries mark a labelling that does not exist with -1 throughout.
    is_missing = ((given == -1) | ~present).all(2) & present.any(2)
    counts = size if problem.num_labels is None else problem.num_labels
    wrong = ((given < 0) | (given >= counts)) & present & ~is_missing[..., None]
    if emissions.is_cpu and not torch.compiler.is_compiling():
        check_values(problem)
        refuse("labels", labels, wrong.view_as(labels), f"a label of its node, in [0, {size})")

    terms = _node_scores(problem, given.clamp(0, size - 1)).masked_fill(~present, 0)
    totals = terms.masked_fill(wrong, math.nan).sum(2)
    # Filling stops the gradient of a forbidden labelling.
    totals = totals.masked_fill(is_missing | (totals == -math.inf), -math.inf)
    return totals if labels.dim() == 3 else totals[:, 0]


def _node_scores(problem: Problem, labels: Tensor) -> Tensor:
    """Each node's emission, its transition or start score and any end score, like `labels`."""
    problem = lowering.apply_constraints(problem)
    emissions, tables, types = problem.emissions, problem.transitions, problem.edge_types
    batch, nodes, size = emissions.shape
    present, has_edge = lowering.present_nodes(problem), lowering.linked_nodes(problem)[:, None]
    node = torch.arange(nodes, device=labels.device)
    parents = problem.parents
    if parents is None:  # A chain's are the last present nodes before each.
        parents = torch.where(present.roll(1, 1), node - 1, -1).cummax(1).values
    parents = parents.unsqueeze(-2)
    above = labels.gather(2, parents.clamp(0, nodes - 1).expand_as(labels))
    wrong = (parents < -1) | (parents >= nodes)

    if types is None:
        sample = torch.arange(batch, device=labels.device)[:, None, None]
        table = (sample, node)[4 - tables.dim() :]
    else:
        table = (types.clamp(0, tables.shape[0] - 1).unsqueeze(-2),)
        wrong = wrong | ((table[0] != types.unsqueeze(-2)) & has_edge)
    start = 0 if problem.start is None else problem.start.expand(nodes, size)[node, labels]
    scores = emissions.gather(2, labels.transpose(1, 2)).transpose(1, 2)
    scores = scores + torch.where(has_edge, tables[(*table, above, labels)], start)
    if problem.end is not None:
        scores = scores + problem.end[labels].where(lowering.chain_leaves(problem)[:, None], 0)
    return scores.masked_fill(wrong, math.nan)
