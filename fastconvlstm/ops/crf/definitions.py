"""The CRF's queries as ops of the registration layer."""

import typing
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastconvlstm.ops.arguments import (
    check_choice,
    check_count,
    check_dtype,
    check_shape,
    check_tensor,
)
from fastconvlstm.ops.backends import select_backend
from fastconvlstm.ops.crf import passes, reference
from fastconvlstm.ops.crf.checks import REDUCTIONS, check_problem
from fastconvlstm.ops.crf.problem import Gradients, Problem
from fastconvlstm.ops.crf.route import load_backend
from fastconvlstm.ops.definition import Definition
from fastconvlstm.ops.registration import Op

# An op's operands are tensors, so a problem's last field travels with the options.
_TENSORS = list(typing.get_type_hints(Problem).items())[:-1]
_TENSOR_COUNT = len(_TENSORS)
Operands: Any = NamedTuple("Operands", _TENSORS)  # type: ignore[misc]
SampleOperands: Any = NamedTuple("SampleOperands", [*_TENSORS, ("noise", Tensor)])  # type: ignore[misc]


class Options(NamedTuple):
    backend: str
    reduction: str = "none"  # Of losses.
    k: int = 1  # Of top-k.
    reverse: bool = False  # Of decoding.


class Result(NamedTuple):
    result: Tensor


class Ranking(NamedTuple):
    scores: Tensor
    labels: Tensor


class Saved(NamedTuple):
    state: Tensor | None  # None if the reference finds the gradients.


# Where a GPU has no kernel, the reference reads the widths of the tree's levels on the host.
_WAITS_FOR_DEVICE = (torch.Tag.cudagraph_unsafe,)


def _problem(operands: Any, options: Options) -> Problem:
    return Problem(*operands[:_TENSOR_COUNT], options.reverse)  # type: ignore[call-arg]


def _define(name: str, check: Callable[[Any, Options], None] | None = None, **fields: Any) -> Op:
    def check_call(operands: Any, options: Options) -> None:
        check_problem(_problem(operands, options))
        check_choice("reduction", options.reduction, REDUCTIONS if name == "tree_crf" else ["none"])
        if name != "tree_crf" and not (operands.labels is None and operands.label_sets is None):
            raise ValueError(f"labels: expected None for {name}, got a tensor")
        if name != "tree_crf_decode" and options.reverse:
            raise ValueError(f"reverse: expected False for {name}, got True")
        if check is not None:
            check(operands, options)

    fields = {"operands": Operands, "results": Result} | fields
    return Op(
        Definition(
            name=name,
            options=Options,
            check=check_call,
            route_name=lambda operands, options: "tree_crf",
            why_reference=lambda operands, _: select_backend(operands.emissions.device).fallback,
            **fields,
        )
    )


def allocate_values(operands: Any, reduction: str) -> Tensor:
    emissions = operands.emissions
    return emissions.new_empty(emissions.shape[0] if reduction == "none" else ())


def allocate_like(scores: Tensor) -> Tensor:
    return torch.empty_like(scores, memory_format=torch.contiguous_format)


def allocate_labels(operands: Any, draws: int | None = None) -> Tensor:
    emissions = operands.emissions
    batch, nodes, _ = emissions.shape
    if draws is None:
        return emissions.new_empty(batch, nodes, dtype=torch.int64)
    return emissions.new_empty(batch, draws, nodes, dtype=torch.int64)


def _allocate_pairs(operands: Any, _: str) -> Tensor:
    return operands.emissions.new_empty(*operands.emissions.shape, operands.emissions.shape[2])


def _allocate_gradients(operands: Any, options: Options, wanted: Sequence[bool]) -> Gradients:
    emissions, transitions, start, end = operands[:4]
    return Gradients(
        allocate_like(emissions),
        allocate_like(transitions) if wanted[1] else None,
        allocate_like(start) if wanted[2] and start is not None else None,
        allocate_like(end) if wanted[3] and end is not None else None,
    )


def _define_sum(
    query: str, plain: Callable[..., Tensor], allocate: Callable[[Any, str], Tensor], **fields: Any
) -> Op:
    """A query with gradients. `allocate` makes its result, given the operands and the reduction."""
    is_value = query == "forward"  # The loss or the log-partition, which may be reduced.
    backward_kernel = "backward" if is_value else f"{query}_backward"

    def run_reference(problem: Problem, options: Options) -> Tensor:
        return plain(problem, options.reduction) if is_value else plain(problem)

    def allocate_saved(operands: Any, options: Options) -> Saved:
        if not passes.has_kernel(options.backend, backward_kernel):
            return Saved(None)
        size = load_backend(options.backend).saved_size(operands, query)
        return Saved(operands.emissions.new_empty(size))

    def forward(operands: Any, options: Options, results: Result, saved: Any, _: Any) -> None:
        problem = _problem(operands, options)
        mean = (options.reduction == "mean",) if is_value else ()
        state = None if saved is None else saved.state
        if not passes.run_kernel(options.backend, query, problem, results.result, state, *mean):
            passes.fill(results, [run_reference(problem, options)])

    def backward(
        operands: Any, options: Options, saved: Saved, incoming: Result, gradients: Any, _: Any
    ) -> None:
        problem = _problem(operands, options)
        mean = (options.reduction == "mean",) if is_value else ()
        grad = incoming.result
        if grad is None or grad.dtype != problem.emissions.dtype:  # In a direct call of the op.
            check_tensor("grad_result", grad)
            check_dtype("grad_result", grad, (problem.emissions.dtype,))
        arguments = saved.state, grad, *mean, gradients
        if not passes.run_kernel(options.backend, backward_kernel, problem, *arguments):
            passes.fill_gradients(lambda own: run_reference(own, options), problem, grad, gradients)

    return _define(
        "tree_crf" if is_value else f"tree_crf_{query}",
        saved=Saved,
        gradients=Gradients,
        reference=lambda operands, options: Result(
            run_reference(_problem(operands, options), options)
        ),
        allocate_results=lambda operands, options: Result(allocate(operands, options.reduction)),
        allocate_saved=allocate_saved,
        allocate_gradients=_allocate_gradients,
        forward=forward,
        backward=backward,
        **fields,
    )


def _define_choice(kernel: str, plain: Callable[[Any, Options], Any], **fields: Any) -> Op:
    """A query that picks labellings. Its kernel takes any further operands, then the results."""

    def forward(operands: Any, options: Options, results: Any, *_: Any) -> None:
        problem, others = _problem(operands, options), operands[_TENSOR_COUNT:]
        if not passes.run_kernel(options.backend, kernel, problem, *others, *results):
            passes.fill(results, plain(operands, options))

    return _define(f"tree_crf_{kernel}", reference=plain, forward=forward, **fields)


def _check_noise(operands: Any, options: Options) -> None:
    emissions, noise = operands.emissions, operands.noise
    check_tensor("noise", noise, emissions.device)
    check_dtype("noise", noise, (emissions.dtype,))
    shape = emissions.shape[0], noise.shape[1] if noise.dim() == 3 else 1, emissions.shape[1]
    check_shape("noise", noise, shape, "batch, draws, nodes")
    check_count("num_samples", noise.shape[1])


VALUE = _define_sum("forward", reference.value, allocate_values)
MARGINALS = _define_sum(
    "marginals",
    reference.marginals,
    lambda operands, _: allocate_like(operands.emissions),
    backward_tags=_WAITS_FOR_DEVICE,
)
PAIR_MARGINALS = _define_sum(
    "pair_marginals", reference.pair_marginals, _allocate_pairs, backward_tags=_WAITS_FOR_DEVICE
)
ENTROPY = _define_sum("entropy", reference.entropy, allocate_values, tags=_WAITS_FOR_DEVICE)
DECODE = _define_choice(
    "decode",
    lambda operands, options: Result(reference.decode(_problem(operands, options))),
    allocate_results=lambda operands, options: Result(allocate_labels(operands)),
)
SAMPLE = _define_choice(
    "sample",
    lambda operands, options: Result(reference.sample(_problem(operands, options), operands.noise)),
    operands=SampleOperands,
    check=_check_noise,
    allocate_results=lambda operands, _: Result(allocate_labels(operands, operands.noise.shape[1])),
)
TOPK = _define_choice(
    "topk",
    lambda operands, options: Ranking(*reference.topk(_problem(operands, options), options.k)),
    results=Ranking,
    check=lambda operands, options: check_count("k", options.k),
    allocate_results=lambda operands, options: Ranking(
        operands.emissions.new_empty(operands.emissions.shape[0], options.k),
        allocate_labels(operands, options.k),
    ),
    tags=_WAITS_FOR_DEVICE,
)
