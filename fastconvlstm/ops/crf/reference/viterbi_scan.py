"""A chain's best labelling as two scans, which export to ONNX with a dynamic length."""

import math

import torch
from torch import Tensor

from fastconvlstm.ops.crf import lowering
from fastconvlstm.ops.crf.problem import Problem
from fastconvlstm.ops.torch_internals import flat_scan


def decode_chain(problem: Problem) -> Tensor:
    # A scan whose inputs require gradients does not export.
    problem = Problem._make(each.detach() if isinstance(each, Tensor) else each for each in problem)
    problem = lowering.apply_constraints(problem)
    present, has_edge = lowering.present_nodes(problem), lowering.linked_nodes(problem)
    emissions, *boundaries = lowering.node_scores(problem, present & ~has_edge)
    scores = sum(boundaries, emissions)
    tables = lowering.gather_tables(problem).transitions
    batch, nodes, size = scores.shape

    def leaf_first(by_node: Tensor) -> Tensor:
        by_step = by_node.transpose(0, 1)
        return by_step if problem.reverse else by_step.flip(0)

    # Each step subtracts the largest score, which must not be that of a label that no edge allows.
    is_barred = has_edge[..., None] & (tables == -math.inf).all(-2)
    by_node, shared = [scores.masked_fill(is_barred, -math.inf), present, has_edge], [tables]
    if tables.dim() > 2:
        by_node, shared = [*by_node, tables.expand(batch, nodes, size, size)], []
    steps = [leaf_first(each) for each in by_node]
    totals, best = flat_scan(_send, [scores.new_zeros(batch, size)], steps, tuple(shared))
    _, labels = flat_scan(_follow, [best.new_zeros(batch, 1)], [best.flip(0)], ())
    labels = (labels.flip(0) if problem.reverse else labels)[..., 0].transpose(0, 1)

    # ONNX's maximum need not pass NaN on, so it is looked for in the scores.
    is_usable = (scores < math.inf).all(2) & ((tables < math.inf).all(-1).all(-1) | ~has_edge)
    is_finite = is_usable.all(1) & (totals[:, 0] > -math.inf)
    return torch.where(present & is_finite[:, None], labels, -1)


def _send(
    message: Tensor, scores: Tensor, is_present: Tensor, has_edge: Tensor, table: Tensor
) -> list[Tensor]:
    """A node's message to its parent, and its best label for each of the parent's."""
    belief = scores + message
    # Kept near zero, the sums of a long chain lose no precision.
    belief = belief - belief.amax(1, keepdim=True).clamp(min=torch.finfo(belief.dtype).min)
    sent, best = (torch.where(has_edge[:, None, None], table, 0.0) + belief[:, None]).max(2)
    # A hole passes the message up, and its parent's label down.
    same_label = torch.arange(scores.shape[1], device=scores.device)
    return [sent.where(is_present[:, None], message), best.where(is_present[:, None], same_label)]


def _follow(above: Tensor, best: Tensor) -> list[Tensor]:
    own = best.gather(1, above)
    return [own, own.clone()]  # A scan's results may not alias each other.
