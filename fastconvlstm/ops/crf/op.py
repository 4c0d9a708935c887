"""The CRF's queries, on a problem that has not been checked yet."""

from typing import Any

import torch
from torch import Tensor

from fastconvlstm.ops.arguments import check_choice, check_count
from fastconvlstm.ops.crf import definitions, passes
from fastconvlstm.ops.crf.checks import REDUCTIONS
from fastconvlstm.ops.crf.definitions import Operands, Options, SampleOperands
from fastconvlstm.ops.crf.problem import Problem
from fastconvlstm.ops.crf.route import Call, choose_route
from fastconvlstm.ops.registration import Op
from fastconvlstm.ops.torch_internals import is_profiling


def _run(op: Op, call: Call, reduction: str = "none", k: int = 1) -> Any:
    problem, backend, is_direct = call
    operands = Operands._make(problem[:-1])
    options = Options(backend, reduction, k, problem.reverse)
    return op.run_directly(operands, options) if is_direct else op(operands, options)


def value(problem: Problem, reduction: str = "none") -> Tensor:
    """The loss of each sample, or its log-partition if there are no gold labels."""
    check_choice("reduction", reduction, REDUCTIONS)
    return _run(definitions.VALUE, choose_route(problem), reduction)[0]


def marginals(problem: Problem) -> Tensor:
    return _run(definitions.MARGINALS, choose_route(problem))[0]


def pair_marginals(problem: Problem) -> Tensor:
    return _run(definitions.PAIR_MARGINALS, choose_route(problem))[0]


def entropy(problem: Problem) -> Tensor:
    return _run(definitions.ENTROPY, choose_route(problem))[0]


def decode(problem: Problem) -> Tensor:
    call = problem, backend, is_direct = choose_route(problem)
    # With nothing to differentiate or to name, the op would only add a third to a tiny call.
    if is_direct and backend != "reference" and not is_profiling():
        labels = definitions.allocate_labels(problem)
        if passes.run_kernel(backend, "decode", problem, labels):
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
    return run(SampleOperands(*problem[:-1], noise), Options(backend))[0]
