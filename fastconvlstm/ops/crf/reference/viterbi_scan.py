"""A chain's best labelling as two scans, which export to ONNX with a dynamic length."""

import math

import torch
from torch import Tensor

from fastconvlstm.ops.crf import lowering
from fastconvlstm.ops.crf.problem import Problem
from fastconvlstm.ops.torch_internals import scan


def decode_chain(problem: Problem) -> Tensor:
    # A scan whose inputs require gradients does not export.
    problem = problem._make(each.detach() if isinstance(each, Tensor) else each for each in problem)
    problem = lowering.apply_constraints(problem)
    present, has_edge = lowering.present_nodes(problem), lowering.linked_nodes(problem)
    scores = lowering.node_scores(problem, present & ~has_edge)
    tables = lowering.gather_tables(problem).transitions
    batch, nodes, size = scores.shape
    label = torch.arange(size, device=scores.device)

    def leaf_first(by_node: Tensor) -> Tensor:
        by_step = by_node.transpose(0, 1)
        return by_step if problem.reverse else by_step.flip(0)

    def send(message: Tensor, step: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Gives a node's message, and its best label for each of its parent's."""
        own_scores, is_present, is_linked, *own_table = step
        belief = own_scores + message
        # Kept near zero, the sums of a long chain lose no precision.
        belief = belief - belief.amax(1, keepdim=True).clamp(min=torch.finfo(belief.dtype).min)
        table = torch.where(is_linked[:, None, None], own_table[0] if own_table else tables, 0.0)
        sent, best = (table + belief[:, None]).max(2)
        is_present = is_present[:, None]
        # A hole passes the message up, and its parent's label down.
        return torch.where(is_present, sent, message), torch.where(is_present, best, label)

    def follow(above: Tensor, best: Tensor) -> tuple[Tensor, Tensor]:
        own = best.gather(1, above)
        return own, own.clone()  # A scan's results may not alias each other.

    by_node = [scores, present, has_edge]
    if tables.dim() > 2:
        by_node.append(tables.expand(batch, nodes, size, size))
    totals, best = scan(send, scores.new_zeros(batch, size), [leaf_first(x) for x in by_node])
    _, labels = scan(follow, best.new_zeros(batch, 1), best.flip(0))
    labels = (labels.flip(0) if problem.reverse else labels)[..., 0].transpose(0, 1)

    # ONNX's maximum need not pass NaN on, so it is looked for in the scores.
    is_usable = (scores < math.inf).all(2) & ((tables < math.inf).all(-1).all(-1) | ~has_edge)
    is_finite = is_usable.all(1) & (totals[:, 0] > -math.inf)
    return torch.where(present & is_finite[:, None], labels, -1)
