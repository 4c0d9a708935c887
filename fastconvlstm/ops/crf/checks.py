"""Checks of a problem: its shapes on every call, and its values where a back end finds a fault."""

import torch
from torch import Tensor

from fastconvlstm.ops.arguments import FLOAT_DTYPES, check_dtype, check_tensor
from fastconvlstm.ops.crf.lowering import linked_nodes
from fastconvlstm.ops.crf.problem import UNKNOWN_LABEL, Gradients, Problem

REDUCTIONS = ("mean", "sum", "none")


def promote_scores(problem: Problem) -> Problem:
    """Converts the scores to float32, or to float64 if any is that."""
    emissions, transitions, start, end = problem[:4]
    if (
        isinstance(transitions, Tensor)
        and emissions.dtype == transitions.dtype == torch.float32
        and (start is None or getattr(start, "dtype", None) == torch.float32)
        and (end is None or getattr(end, "dtype", None) == torch.float32)
    ):
        return problem
    scores = {
        name: getattr(problem, name)
        for name in Gradients._fields
        if name in ("emissions", "transitions") or getattr(problem, name) is not None
    }
    dtype = torch.float32
    for name, score in scores.items():
        check_tensor(name, score)
        check_dtype(name, score, FLOAT_DTYPES)
        if score.dtype == torch.float64:
            dtype = torch.float64
    converted = {name: score.to(dtype) for name, score in scores.items() if score.dtype != dtype}
    return problem._replace(**converted) if converted else problem


def check_problem(problem: Problem) -> None:
    emissions, transitions = problem.emissions, problem.transitions
    check_tensor("emissions", emissions)
    check_dtype("emissions", emissions, (torch.float32, torch.float64))
    if emissions.dim() != 3 or emissions.shape[2] == 0:
        raise ValueError(
            "emissions: expected shape (batch, nodes, labels) with at least one label, "
            f"got {tuple(emissions.shape)}"
        )
    batch, nodes, size = emissions.shape
    device, scores, indices, flags = emissions.device, emissions.dtype, torch.int64, torch.bool
    check_tensor("transitions", transitions)

    def check(
        name: str, dtype: torch.dtype, shape: tuple[int, ...], axes: str, optional_axes: int = 0
    ) -> None:
        """The first `optional_axes` of `shape`, which `axes` names, may be left out."""
        tensor = getattr(problem, name)
        if tensor is None:
            return
        check_tensor(name, tensor, device)
        if tensor.dtype != dtype:
            check_dtype(name, tensor, (dtype,))
        left_out = len(shape) - tensor.dim()
        if not 0 <= left_out <= optional_axes or tensor.shape != shape[left_out:]:
            shapes = " or ".join(str(shape[first:]) for first in range(optional_axes, -1, -1))
            raise ValueError(f"{name}: expected shape {shapes} ({axes}), got {tuple(tensor.shape)}")

    if problem.edge_types is None:
        check("transitions", scores, (batch, nodes, size, size), "batch, nodes, labels, labels", 2)
    else:
        if transitions.dim() != 3 or transitions.shape[0] == 0:
            raise ValueError(
                "transitions: expected shape (types, labels, labels) beside edge_types, "
                f"got {tuple(transitions.shape)}"
            )
        check("transitions", scores, (transitions.shape[0], size, size), "types, labels, labels")
    if problem.parents is None:
        check("start", scores, (size,), "labels")
    else:
        check("start", scores, (nodes, size), "nodes, labels", 1)
        check("parents", indices, (batch, nodes), "batch, nodes", 1)
    check("end", scores, (size,), "labels")
    check("mask", flags, (batch, nodes), "batch, nodes")
    check("num_labels", indices, (nodes,), "nodes")
    check("edge_types", indices, (batch, nodes), "batch, nodes", 1)
    check("allowed", flags, (size, size), "labels, labels")
    check("allowed_start", flags, (size,), "labels")
    check("allowed_end", flags, (size,), "labels")
    check("labels", indices, (batch, nodes), "batch, nodes")
    check("label_sets", flags, (batch, nodes, size), "batch, nodes, labels")
    _check_combination(problem)


def _check_combination(problem: Problem) -> None:
    if problem.parents is not None and problem.end is not None:
        raise ValueError("end: expected None beside parents, as only a chain has one, got a tensor")
    if problem.parents is not None and problem.reverse:
        raise ValueError("reverse: expected False beside parents, got True")
    if problem.labels is not None and problem.label_sets is not None:
        raise ValueError("label_sets: expected None beside labels, got a tensor")
    if problem.start is None and problem.allowed_start is not None:
        raise ValueError("allowed_start: expected None without start scores, got a tensor")
    if problem.end is None and problem.allowed_end is not None:
        raise ValueError("allowed_end: expected None without end scores, got a tensor")


def refuse(name: str, values: Tensor, wrong: Tensor, expected: str) -> None:
    if torch.func.debug_unwrap(wrong).any():  # Under vmap, only this shows the values.
        index = wrong.nonzero()[0].tolist()
        raise ValueError(f"{name}: expected {expected}, got {int(values[tuple(index)])} at {index}")


def node_depths(parents: Tensor) -> Tensor:
    """Each node's distance from its root. Raises unless `parents` is a forest."""
    nodes = parents.shape[-1]
    wrong = (parents < -1) | (parents >= nodes)
    refuse("parents", parents, wrong, f"-1 for a root or a node in [0, {nodes})")
    ancestors, depths = parents, (parents >= 0).long()
    for _ in range(nodes.bit_length()):  # Each round doubles the distance to the ancestor.
        climbing, index = ancestors >= 0, ancestors.clamp(min=0)
        depths = depths + climbing * depths.gather(-1, index)
        ancestors = torch.where(climbing, ancestors.gather(-1, index), -1)
    if (ancestors >= 0).any():
        *sample, node = (ancestors >= 0).nonzero()[0].tolist()
        place = f" of sample {sample[0]}" if sample else ""
        on_cycle = int(ancestors[(*sample, node)])
        raise ValueError(f"parents: expected a forest, got a cycle through node {on_cycle}{place}")
    return depths


def read_parents(problem: Problem) -> Tensor | None:
    """The parents that count: in a tree per sample, padding may hold anything."""
    if problem.parents is None or problem.mask is None or problem.parents.dim() == 1:
        return problem.parents
    return problem.parents.masked_fill(~problem.mask, -1)


def check_indices(problem: Problem) -> None:
    """Checks the counts, the edge types and the labels."""
    labels, num_labels, size = problem.labels, problem.num_labels, problem.emissions.shape[2]
    expected = f"a label in [0, {size})"
    if num_labels is not None:
        wrong = (num_labels < 1) | (num_labels > size)
        refuse("num_labels", num_labels, wrong, f"counts in [1, {size}]")
        expected = "a label from 0 to below its node's count"
    if labels is not None:
        wrong = (labels < 0) | (labels >= (size if num_labels is None else num_labels))
        wrong = wrong & (labels != UNKNOWN_LABEL)
        if problem.mask is not None:
            wrong = wrong & problem.mask
        refuse("labels", labels, wrong, f"{expected}, or {UNKNOWN_LABEL} for an unknown one")
    if problem.edge_types is not None:
        types = problem.edge_types.expand(problem.emissions.shape[:2])
        count = len(problem.transitions)
        wrong = ((types < 0) | (types >= count)) & linked_nodes(problem)
        refuse("edge_types", types, wrong, f"a type in [0, {count})")


def check_values(problem: Problem) -> None:
    """Raises the error for whatever made a kernel return False."""
    if (parents := read_parents(problem)) is not None:
        node_depths(parents)
    check_indices(problem)
