"""The CRF's queries, on a problem that has not been checked yet."""

from typing import Any

import torch
from torch import Tensor

from fastconvlstm.ops.arguments import check_choice, check_count
from fastconvlstm.ops.crf import definitions
from fastconvlstm.ops.crf.checks import REDUCTIONS
from fastconvlstm.ops.crf.definitions import (
    Operands,
    Options,
    SampleOperands,
    allocate_labels,
    allocate_like,
    allocate_values,
)
from fastconvlstm.ops.crf.passes import run_kernel
from fastconvlstm.ops.crf.problem import Gradients, Problem
from fastconvlstm.ops.crf.route import Call, choose_route
from fastconvlstm.ops.direct import needs_gradients
from fastconvlstm.ops.registration import Op
from fastconvlstm.ops.torch_internals import is_profiling

_SCORE_COUNT = len(Gradients._fields)


def _run(op: Op, call: Call, reduction: str = "none", k: int = 1) -> Any:
    problem, backend, is_direct = call
    operands = Operands._make(problem[:-1])
    options = Options(backend, reduction, k, problem.reverse)
    return op.run_directly(operands, options) if is_direct else op(operands, options)


def _needs_only_kernel(call: Call, has_gradients: bool = True) -> bool:
    """With nothing to differentiate or to name, the op would only add half to a tiny call."""
    problem, backend, is_direct = call
    return (
        is_direct
        and backend != "reference"
        and not (has_gradients and needs_gradients(problem[:_SCORE_COUNT]))
        and not is_profiling()
    )


def value(problem: Problem, reduction: str = "none") -> Tensor:
    """The loss of each sample, or its log-partition if there are no gold labels."""
    check_choice("reduction", reduction, REDUCTIONS)
    call = problem, backend, _ = choose_route(problem)
    if _needs_only_kernel(call):
        values = allocate_values(problem, reduction)
        if run_kernel(backend, "forward", problem, values, None, reduction == "mean"):
            return values
    return _run(definitions.VALUE, call, reduction)[0]


def marginals(problem: Problem) -> Tensor:
    call = problem, backend, _ = choose_route(problem)
    if _needs_only_kernel(call):
        result = allocate_like(problem.emissions)
        if run_kernel(backend, "marginals", problem, result, None):
            return result
    return _run(definitions.MARGINALS, call)[0]


def pair_marginals(problem: Problem) -> Tensor:
    return _run(definitions.PAIR_MARGINALS, choose_route(problem))[0]


def entropy(problem: Problem) -> Tensor:
    return _run(definitions.ENTROPY, choose_route(problem))[0]


def decode(problem: Problem) -> Tensor:
    call = problem, backend, _ = choose_route(problem)
    if _needs_only_kernel(call, has_gradients=False):
        labels = allocate_labels(problem)
        if run_kernel(backend, "decode", problem, labels):
            return labels
    return _run(definitions.DECODE, call)[0]


def topk(problem: Problem, k: int) -> tuple[Tensor, Tensor]:
    check_count("k", k)
    scores, labels = _run(definitions.TOPK, choose_route(problem), k=k)
    return scores.detach(), labels


def sample(problem: Problem, num_samples: int, generator: torch.Generator | None) -> Tensor:
    check_count("num_samples", num_samples)
    if not (generator is None or isinstance(generator, torch.Generator)):
        raise TypeError(f"generator: expected a torch.Generator or None, got {generator!r}")
    call = choose_route(problem)
    emissions = call[0].emissions
    shape = (emissions.shape[0], num_samples, emissions.shape[1])
    # With symbolic sizes, torch.rand refuses even a generator of None.
    source: dict[str, Any] = {} if generator is None else {"generator": generator}
    return draw(call, torch.rand(shape, dtype=emissions.dtype, device=emissions.device, **source))


def draw(call: Call, noise: Tensor) -> Tensor:
    """The labellings that uniform `noise`, (batch, draws, nodes), picks."""
    problem, backend, is_direct = call
    run = definitions.SAMPLE.run_directly if is_direct else definitions.SAMPLE
    return run(SampleOperands._make((*problem[:-1], noise)), Options(backend))[0]
