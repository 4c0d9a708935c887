"""Each pass allocates its results, has a back end fill them, and explains a refusal."""

import functools
import importlib
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from fastconvlstm.ops.arguments import check_choice
from fastconvlstm.ops.tree_crf.checks import check_values
from fastconvlstm.ops.tree_crf.problem import Backend, Gradients, Problem


@functools.cache
def load_backend(name: str) -> Backend:
    check_choice("backend", name, ("cpu", "triton"))
    # Imported on first use, since triton is slow to load and may be absent.
    return cast(Backend, importlib.import_module(f"{__package__}.{name}"))


def _dense(tensor: Tensor | None) -> Tensor | None:
    """With its values in order in aligned memory, which nearly every tensor already has."""
    if tensor is None:
        return None
    if tensor.is_contiguous() and not (tensor.is_neg() or tensor.data_ptr() % tensor.itemsize):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _run(kernel: Any, problem: Problem, *others: Any) -> bool:
    """Returns False if there are no samples or no nodes, and so nothing was filled."""
    if problem.emissions.numel() == 0:
        check_values(problem)
        return False
    if not kernel(Problem._make(map(_dense, problem)), *others):
        check_values(problem)
        raise RuntimeError("parents, labels or num_labels changed while a kernel was reading them")
    return True


def allocate_values(problem: Problem, backend: str, save: bool) -> tuple[Tensor, Tensor | None]:
    emissions = problem.emissions
    saved = emissions.new_empty(load_backend(backend).saved_size(problem)) if save else None
    return emissions.new_empty(emissions.shape[0]), saved


def allocate_like(scores: Tensor) -> Tensor:
    return torch.empty_like(scores, memory_format=torch.contiguous_format)


def allocate_gradients(problem: Problem, wanted: Sequence[bool]) -> Gradients:
    emissions, transitions, start = problem[:3]
    if len(wanted) != 3:
        raise ValueError(f"wanted: expected a flag for each of the 3 scores, got {len(wanted)}")
    return Gradients(
        allocate_like(emissions),
        allocate_like(transitions) if wanted[1] else None,
        allocate_like(start) if wanted[2] and start is not None else None,
    )


def allocate_labels(problem: Problem) -> Tensor:
    batch, nodes, _ = problem.emissions.shape
    return problem.parents.new_empty(batch, nodes)


def forward(problem: Problem, backend: str, save: bool) -> tuple[Tensor, Tensor | None]:
    values, saved = allocate_values(problem, backend, save)
    if not _run(load_backend(backend).forward, problem, values, saved):
        values.zero_()
    return values, saved


def _find_gradients(
    kernel: Any, problem: Problem, wanted: Sequence[bool], *others: Tensor
) -> Gradients:
    gradients = allocate_gradients(problem, wanted)
    if not _run(kernel, problem, *map(_dense, others), gradients):
        for gradient in gradients:
            if gradient is not None:
                gradient.zero_()
    return gradients


def backward(
    problem: Problem, backend: str, saved: Tensor, grad_values: Tensor, wanted: Sequence[bool]
) -> Gradients:
    return _find_gradients(load_backend(backend).backward, problem, wanted, saved, grad_values)


def marginals_backward(
    problem: Problem, backend: str, grad_marginals: Tensor, wanted: Sequence[bool]
) -> Gradients:
    return _find_gradients(
        load_backend(backend).marginals_backward, problem, wanted, grad_marginals
    )


def marginals(problem: Problem, backend: str) -> Tensor:
    result = allocate_like(problem.emissions)
    _run(load_backend(backend).marginals, problem, result)
    return result


def decode(problem: Problem, backend: str) -> Tensor:
    result = allocate_labels(problem)
    _run(load_backend(backend).decode, problem, result)
    return result
