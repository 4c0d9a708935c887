"""Each pass allocates its results, has a back end fill them, and explains a refusal.

A pass takes a problem that has been checked, and tensors that are dense. Where the back end lacks
a kernel, the pass calls the reference.
"""

import functools
import importlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from fastconvlstm.ops.arguments import check_choice
from fastconvlstm.ops.crf import reference
from fastconvlstm.ops.crf.checks import check_values
from fastconvlstm.ops.crf.legacy import Adapted
from fastconvlstm.ops.crf.problem import Backend, Gradients, Problem


class Query(NamedTuple):
    """A result that has gradients. Only `VALUE` has an option, its reduction."""

    op_name: str
    kernel: str
    backward_kernel: str
    reference: Callable[..., Tensor]
    axes: tuple[int, ...]  # Of the emissions, whose sizes make the result's shape.


VALUE = Query("tree_crf", "forward", "backward", reference.value, (0,))
MARGINALS = Query(
    "tree_crf_marginals", "marginals", "marginals_backward", reference.marginals, (0, 1, 2)
)
PAIR_MARGINALS = Query(
    "tree_crf_pair_marginals",
    "pair_marginals",
    "pair_marginals_backward",
    reference.pair_marginals,
    (0, 1, 2, 2),
)
ENTROPY = Query("tree_crf_entropy", "entropy", "entropy_backward", reference.entropy, (0,))
QUERIES = (VALUE, MARGINALS, PAIR_MARGINALS, ENTROPY)


@functools.cache
def load_backend(name: str) -> Backend:
    check_choice("backend", name, ("cpu", "triton"))
    # Imported on first use, since triton is slow to load and may be absent.
    module = importlib.import_module(f"{__package__}.{name}")
    return cast(Backend, module if hasattr(module, "FEATURES") else Adapted(module))


def has_kernel(backend: str, kernel: str) -> bool:
    return hasattr(load_backend(backend), kernel)


def make_dense(tensors: Iterable[Any]) -> list[Any]:
    """With their values in order in aligned memory, which nearly every tensor already has."""
    return [
        x
        if not isinstance(x, Tensor)
        or (x.is_contiguous() and not (x.is_neg() or x.data_ptr() % x.itemsize))
        else x.clone(memory_format=torch.contiguous_format)
        for x in tensors
    ]


def _run(backend: str, kernel: str, problem: Problem, *others: Any) -> bool:
    """Returns False if there are no samples or no nodes, and so nothing was filled."""
    if problem.emissions.numel() == 0:
        check_values(problem)
        return False
    if not getattr(load_backend(backend), kernel)(problem, *others):
        check_values(problem)
        raise RuntimeError("a tensor of indices changed while a kernel was reading it")
    return True


def result_shape(query: Query, problem: Problem, reduction: str = "none") -> list[int]:
    shape = problem.emissions.shape
    return [shape[axis] for axis in query.axes] if reduction == "none" else []


def saved_size(query: Query, problem: Problem, backend: str) -> int:
    if not has_kernel(backend, query.backward_kernel):
        return 0
    return load_backend(backend).saved_size(problem, query.kernel)


def allocate_result(
    query: Query, problem: Problem, backend: str, save: bool, *options: str
) -> tuple[Tensor, Tensor | None]:
    size = saved_size(query, problem, backend) if save else 0
    saved = problem.emissions.new_empty(size) if save else None
    return problem.emissions.new_empty(result_shape(query, problem, *options)), saved


def forward(
    query: Query, problem: Problem, backend: str, save: bool, *options: str
) -> tuple[Tensor, Tensor | None]:
    result, saved = allocate_result(query, problem, backend, save, *options)
    kept = saved if has_kernel(backend, query.backward_kernel) else None
    if not has_kernel(backend, query.kernel):
        with torch.no_grad():
            result.copy_(query.reference(problem))
    elif not _run(backend, query.kernel, problem, result, kept, *_are_means(options)):
        result.zero_()
    return result, saved


def _are_means(reductions: Sequence[str]) -> list[bool]:
    return [reduction == "mean" for reduction in reductions]


def allocate_like(scores: Tensor) -> Tensor:
    return torch.empty_like(scores, memory_format=torch.contiguous_format)


def allocate_gradients(problem: Problem, wanted: Sequence[bool]) -> Gradients:
    emissions, transitions, start, end = problem[:4]
    if len(wanted) != 4:
        raise ValueError(f"wanted: expected a flag for each of the 4 scores, got {len(wanted)}")
    return Gradients(
        allocate_like(emissions),
        allocate_like(transitions) if wanted[1] else None,
        allocate_like(start) if wanted[2] and start is not None else None,
        allocate_like(end) if wanted[3] and end is not None else None,
    )


def backward(
    query: Query,
    problem: Problem,
    backend: str,
    saved: Tensor,
    grad: Tensor,
    wanted: Sequence[bool],
    *options: str,
) -> Gradients:
    gradients = allocate_gradients(problem, wanted)
    filled = {name: x for name, x in gradients._asdict().items() if x is not None}
    if not has_kernel(backend, query.backward_kernel):
        # Inside an op, autograd is switched off and torch.func is not.
        _, pull_back = torch.func.vjp(  # type: ignore[misc]
            lambda scores: query.reference(problem._replace(**scores)),
            {name: getattr(problem, name) for name in filled},
        )
        for name, found in pull_back(grad)[0].items():
            filled[name].copy_(found)
    elif not _run(
        backend, query.backward_kernel, problem, saved, grad, *_are_means(options), gradients
    ):
        for gradient in filled.values():
            gradient.zero_()
    return gradients


def allocate_labels(problem: Problem, *draws: int) -> Tensor:
    batch, nodes, _ = problem.emissions.shape
    return problem.emissions.new_empty((batch, *draws, nodes), dtype=torch.int64)


def decode(problem: Problem, backend: str) -> Tensor:
    labels = allocate_labels(problem)
    _run(backend, "decode", problem, labels)
    return labels


def sample(problem: Problem, backend: str, noise: Tensor) -> Tensor:
    if not has_kernel(backend, "sample"):
        return reference.sample(problem, noise)
    labels = allocate_labels(problem, noise.shape[1])
    _run(backend, "sample", problem, noise, labels)
    return labels


def allocate_topk(problem: Problem, k: int) -> tuple[Tensor, Tensor]:
    return problem.emissions.new_empty(problem.emissions.shape[0], k), allocate_labels(problem, k)


def topk(problem: Problem, backend: str, k: int) -> tuple[Tensor, Tensor]:
    if not has_kernel(backend, "topk") or problem.emissions.numel() == 0:
        return reference.topk(problem, k)
    scores, labels = allocate_topk(problem, k)
    _run(backend, "topk", problem, scores, labels)
    return scores, labels
