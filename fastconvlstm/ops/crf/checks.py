"""Checks of a problem: its shapes on every call, and its values where a back end finds a fault."""

import torch
from torch import Tensor

from fastconvlstm.ops.arguments import FLOAT_DTYPES, check_dtype, check_tensor
from fastconvlstm.ops.crf.problem import UNKNOWN_LABEL, Problem

REDUCTIONS = ("mean", "sum", "none")


def promote_scores(problem: Problem) -> Problem:
    """Converts the scores to float32, or to float64 if any is that."""
    emissions, transitions, start = problem[:3]
    scores = {"emissions": emissions, "transitions": transitions}
    if start is not None:
        scores["start"] = start
    dtype = torch.float32
    for name, score in scores.items():
        check_tensor(name, score)
        check_dtype(name, score, FLOAT_DTYPES)
        if score.dtype == torch.float64:
            dtype = torch.float64
    return Problem(
        emissions if emissions.dtype == dtype else emissions.to(dtype),
        transitions if transitions.dtype == dtype else transitions.to(dtype),
        start if start is None or start.dtype == dtype else start.to(dtype),
        *problem[3:],
    )


def _check(
    name: str,
    tensor: Tensor | None,
    device: torch.device,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    axes: str,
    least_axes: int,
) -> None:
    """Requires the last `least_axes` or more axes of `shape`, which `axes` names."""
    check_tensor(name, tensor, device)
    assert tensor is not None
    check_dtype(name, tensor, (dtype,))
    if tensor.dim() < least_axes or tensor.shape != shape[-tensor.dim() :]:
        shapes = " or ".join(str(shape[-count:]) for count in range(least_axes, len(shape) + 1))
        raise ValueError(f"{name}: expected shape {shapes} ({axes}), got {tuple(tensor.shape)}")


def check_problem(problem: Problem) -> None:
    emissions, transitions, start, parents, mask, num_labels, labels = problem
    check_tensor("emissions", emissions)
    check_dtype("emissions", emissions, (torch.float32, torch.float64))
    if emissions.dim() != 3 or emissions.shape[2] == 0:
        raise ValueError(
            "emissions: expected shape (batch, nodes, labels) with at least one label, "
            f"got {tuple(emissions.shape)}"
        )
    batch, nodes, size = emissions.shape
    device, dtype = emissions.device, emissions.dtype
    tables = (batch, nodes, size, size)
    _check("transitions", transitions, device, dtype, tables, "batch, nodes, labels, labels", 2)
    _check("parents", parents, device, torch.int64, (batch, nodes), "batch, nodes", 1)
    if start is not None:
        _check("start", start, device, dtype, (nodes, size), "nodes, labels", 1)
    if mask is not None:
        _check("mask", mask, device, torch.bool, (batch, nodes), "batch, nodes", 2)
    if num_labels is not None:
        _check("num_labels", num_labels, device, torch.int64, (nodes,), "nodes", 1)
    if labels is not None:
        _check("labels", labels, device, torch.int64, (batch, nodes), "batch, nodes", 2)


def _refuse(name: str, values: Tensor, wrong: Tensor, expected: str) -> None:
    found = wrong
    while torch._C._functorch.is_functorch_wrapped_tensor(found):  # vmap hides values.
        found = torch._C._functorch.get_unwrapped(found)
    if found.any():
        index = wrong.nonzero()[0].tolist()
        raise ValueError(f"{name}: expected {expected}, got {int(values[tuple(index)])} at {index}")


def node_depths(parents: Tensor) -> Tensor:
    """Each node's distance from its root. Raises unless `parents` is a forest."""
    nodes = parents.shape[-1]
    wrong = (parents < -1) | (parents >= nodes)
    _refuse("parents", parents, wrong, f"-1 for a root or a node in [0, {nodes})")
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


def read_parents(problem: Problem) -> Tensor:
    """The parents that count: in a tree per sample, padding may hold anything."""
    if problem.mask is None or problem.parents.dim() == 1:
        return problem.parents
    return problem.parents.masked_fill(~problem.mask, -1)


def check_labels(problem: Problem) -> None:
    labels, num_labels, size = problem.labels, problem.num_labels, problem.emissions.shape[2]
    expected = f"a label in [0, {size})"
    if num_labels is not None:
        wrong = (num_labels < 1) | (num_labels > size)
        _refuse("num_labels", num_labels, wrong, f"counts in [1, {size}]")
        expected = "a label from 0 to below its node's count"
    if labels is not None:
        wrong = (labels < 0) | (labels >= (size if num_labels is None else num_labels))
        wrong = wrong & (labels != UNKNOWN_LABEL)
        if problem.mask is not None:
            wrong = wrong & problem.mask
        _refuse("labels", labels, wrong, f"{expected}, or {UNKNOWN_LABEL} for an unknown one")


def check_values(problem: Problem) -> None:
    node_depths(read_parents(problem))
    check_labels(problem)
