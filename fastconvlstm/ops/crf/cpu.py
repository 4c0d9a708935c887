"""The C++ kernels, as the `Backend` of problem.py. They copy any tensor that is not dense."""

from typing import Any

import torch
from torch import Tensor

from fastconvlstm.ops.crf.problem import DeclinedError, Gradients, Problem
from fastconvlstm.ops.extension import native
from fastconvlstm.ops.routes import Route, is_explaining, record

_kernels = native.tree_crf
# Read once, since torch.compile cannot trace the extension's attributes.
_SAVED_PLANES = _kernels.SAVED_PLANES
_MOST_LABELS_FOR_SAMPLES_IN_LANES = _kernels.MOST_LABELS_FOR_SAMPLES_IN_LANES
_WIDEST_VECTOR_BYTES = _kernels.WIDEST_VECTOR_BYTES
_SAVED_PER_SAMPLE, _SAVED_NOTES = _kernels.SAVED_PER_SAMPLE, _kernels.SAVED_NOTES


def saved_size(problem: Problem, query: str) -> int:
    """Has room for the widest vectors of any machine. The kernels touch only what they need."""
    if query == "pair_marginals":  # Its backward pass starts again from the scores.
        return 0
    batch, nodes, size = problem.emissions.shape
    lanes = _WIDEST_VECTOR_BYTES // problem.emissions.dtype.itemsize
    vectors_per_node = batch * ((size + lanes - 1) // lanes)
    if _may_put_samples_in_lanes(problem):  # The plan then takes the layout with less padding.
        least = min if type(vectors_per_node) is int else torch.sym_min
        vectors_per_node = least(vectors_per_node, (batch + lanes - 1) // lanes * size)
    planes = _SAVED_PLANES * nodes * vectors_per_node * lanes
    return planes + _SAVED_PER_SAMPLE * batch + _SAVED_NOTES


def _may_put_samples_in_lanes(problem: Problem) -> bool:
    parents, types = problem.parents, problem.edge_types
    # Holes in the mask give each chain a tree of its own.
    has_one_tree = problem.mask is None if parents is None else parents.dim() == 1
    kind_of_tables = problem.transitions.dim() - 2 if types is None else -1
    return (
        has_one_tree
        and (types is None or types.dim() == 1)
        and problem.emissions.dtype == torch.float32
        and problem.emissions.shape[2] <= _MOST_LABELS_FOR_SAMPLES_IN_LANES[kind_of_tables]
    )


def accepts(problem: Problem) -> bool:
    """Whether the kernels take these dtypes and shapes: then no check of them would fail."""
    try:
        return _kernels.accepts(problem)
    except (BufferError, RuntimeError, ValueError):  # Such as a tensor that DLPack cannot describe.
        return False


def _report(pass_name: str, route: Any) -> bool:
    """`route` is None if the kernel has refused an index."""
    if route is None:
        return False
    if route.declined:
        raise DeclinedError("a transition, start or end score is above a million")
    if is_explaining():
        notes = {
            "sparse table": route.sparse_edges,
            "unknown labels summed out": route.unknown_nodes,
        }
        fallbacks = {
            "scores far apart, so some edges were redone in extended range": route.redone_edges,
            "the binary kernels take only finite, moderate scores": route.binary_gave_up,
            "an emission above a million, so labels were checked in turn": route.met_huge_score,
            "the instruction set changed, so the forward pass ran again": route.repeated_forward,
        }
        algorithm = ", ".join([route.algorithm, *filter(notes.get, notes)])
        fallback = "; ".join(filter(fallbacks.get, fallbacks)) or None
        record(Route("tree_crf", pass_name, "cpu", algorithm, route.threads, fallback))
    return True


def forward(problem: Problem, values: Tensor, saved: Tensor | None, mean: bool) -> bool:
    route = _kernels.forward(problem, values, saved, mean, torch.get_num_threads())
    return _report("forward", route)


def backward(
    problem: Problem, saved: Tensor, grad_values: Tensor, mean: bool, gradients: Gradients
) -> bool:
    return _report("backward", _kernels.backward(problem, saved, grad_values, mean, gradients))


def marginals(problem: Problem, result: Tensor, saved: Tensor | None) -> bool:
    return _report("forward", _kernels.marginals(problem, result, saved, torch.get_num_threads()))


def marginals_backward(problem: Problem, saved: Tensor, grad: Tensor, gradients: Gradients) -> bool:
    return _report("backward", _kernels.marginals_backward(problem, saved, grad, gradients))


def entropy(problem: Problem, result: Tensor, saved: Tensor | None) -> bool:
    return _report("forward", _kernels.entropy(problem, result, saved, torch.get_num_threads()))


def entropy_backward(problem: Problem, saved: Tensor, grad: Tensor, gradients: Gradients) -> bool:
    return _report("backward", _kernels.entropy_backward(problem, saved, grad, gradients))


def pair_marginals(problem: Problem, result: Tensor, saved: Tensor | None) -> bool:
    return _report("forward", _kernels.pair_marginals(problem, result, torch.get_num_threads()))


def pair_marginals_backward(
    problem: Problem, saved: Tensor, grad: Tensor, gradients: Gradients
) -> bool:
    route = _kernels.pair_marginals_backward(problem, grad, gradients, torch.get_num_threads())
    return _report("backward", route)


def decode(problem: Problem, result: Tensor) -> bool:
    return _report("forward", _kernels.decode(problem, result, torch.get_num_threads()))


def topk(problem: Problem, scores: Tensor, labels: Tensor) -> bool:
    return _report("forward", _kernels.topk(problem, scores, labels, torch.get_num_threads()))


def sample(problem: Problem, noise: Tensor, result: Tensor) -> bool:
    return _report("forward", _kernels.sample(problem, noise, result, torch.get_num_threads()))
