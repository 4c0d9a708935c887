"""Each pass allocates its results, has a back end fill them, and explains a refusal.

A pass takes a problem that has been checked, and tensors that are dense.
"""

import functools
import importlib
from collections.abc import Iterable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from fastconvlstm.ops.arguments import check_choice
from fastconvlstm.ops.crf.checks import check_values
from fastconvlstm.ops.crf.problem import Backend, Gradients, Problem


@functools.cache
def load_backend(name: str) -> Backend:
    check_choice("backend", name, ("cpu", "triton"))
    # Imported on first use, since triton is slow to load and may be absent.
    return cast(Backend, importlib.import_module(f"{__package__}.{name}"))


def make_dense(tensors: Iterable[Tensor | None]) -> list[Any]:
    """With their values in order in aligned memory, which nearly every tensor already has."""
    return [
        x
        if x is None or (x.is_contiguous() and not (x.is_neg() or x.data_ptr() % x.itemsize))
        else x.clone(memory_format=torch.contiguous_format)
        for x in tensors
    ]


def _run(kernel: Any, problem: Problem, *others: Any) -> bool:
    """Returns False if there are no samples or no nodes, and so nothing was filled."""
    if problem.emissions.numel() == 0:
        check_values(problem)
        return False
    if not kernel(problem, *others):
        check_values(problem)
        raise RuntimeError("parents, labels or num_labels changed while a kernel was reading them")
    return True


def values_shape(problem: Problem, reduction: str) -> Sequence[int]:
    return problem.emissions.shape[:1] if reduction == "none" else ()


def _allocate_saved(problem: Problem, backend: str, of_marginals: bool) -> Tensor:
    return problem.emissions.new_empty(load_backend(backend).saved_size(problem, of_marginals))


def allocate_values(
    problem: Problem, backend: str, save: bool, reduction: str
) -> tuple[Tensor, Tensor | None]:
    saved = _allocate_saved(problem, backend, False) if save else None
    return problem.emissions.new_empty(values_shape(problem, reduction)), saved


def allocate_marginals(problem: Problem, backend: str, save: bool) -> tuple[Tensor, Tensor | None]:
    saved = _allocate_saved(problem, backend, True) if save else None
    return allocate_like(problem.emissions), saved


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


def forward(
    problem: Problem, backend: str, save: bool, reduction: str
) -> tuple[Tensor, Tensor | None]:
    values, saved = allocate_values(problem, backend, save, reduction)
    if not _run(load_backend(backend).forward, problem, values, saved, reduction == "mean"):
        values.zero_()
    return values, saved


def marginals(problem: Problem, backend: str, save: bool) -> tuple[Tensor, Tensor | None]:
    result, saved = allocate_marginals(problem, backend, save)
    _run(load_backend(backend).marginals, problem, result, saved)
    return result, saved


def _find_gradients(
    kernel: Any, problem: Problem, wanted: Sequence[bool], *others: Any
) -> Gradients:
    gradients = allocate_gradients(problem, wanted)
    if not _run(kernel, problem, *others, gradients):
        for gradient in gradients:
            if gradient is not None:
                gradient.zero_()
    return gradients


def backward(
    problem: Problem,
    backend: str,
    saved: Tensor,
    grad_values: Tensor,
    wanted: Sequence[bool],
    reduction: str,
) -> Gradients:
    kernel = load_backend(backend).backward
    return _find_gradients(kernel, problem, wanted, saved, grad_values, reduction == "mean")


def marginals_backward(
    problem: Problem, backend: str, saved: Tensor, grad_marginals: Tensor, wanted: Sequence[bool]
) -> Gradients:
    kernel = load_backend(backend).marginals_backward
    return _find_gradients(kernel, problem, wanted, saved, grad_marginals)


def decode(problem: Problem, backend: str) -> Tensor:
    result = allocate_labels(problem)
    _run(load_backend(backend).decode, problem, result)
    return result
