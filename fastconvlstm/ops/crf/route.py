"""Chooses the back end of a call, and gives it the problem in a form that it takes."""

import functools
import importlib
from collections.abc import Iterable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from fastconvlstm.ops.arguments import check_choice
from fastconvlstm.ops.backends import choose_backend
from fastconvlstm.ops.crf import lowering
from fastconvlstm.ops.crf.checks import check_indices, check_problem, promote_scores
from fastconvlstm.ops.crf.legacy import Adapted
from fastconvlstm.ops.crf.problem import Backend, Problem
from fastconvlstm.ops.direct import may_skip_dispatcher
from fastconvlstm.ops.torch_internals import constant_under_compile

_CPU = torch.device("cpu")


class Call(NamedTuple):
    """A checked problem and its way to the kernels."""

    problem: Problem
    backend: str
    is_direct: bool  # Whether it goes around the dispatcher.


@functools.cache
def load_backend(name: str) -> Backend:
    check_choice("backend", name, ("cpu", "triton"))
    # Imported on first use, since triton is slow to load, and either may be absent.
    module = importlib.import_module(f"{__package__}.{name}")
    return cast(Backend, module if hasattr(module, "FEATURES") else Adapted(module))


@constant_under_compile
def takes(backend: str, feature: str) -> bool:
    return backend == "reference" or feature in load_backend(backend).FEATURES


def make_dense(tensors: Iterable[Tensor | None]) -> list[Any]:
    """With their values in order in aligned memory, which nearly every tensor already has."""
    return [
        x
        if x is None or (x.is_contiguous() and not x.data_ptr() % x.itemsize)
        else x.clone(memory_format=torch.contiguous_format)
        for x in tensors
    ]


def choose_route(problem: Problem) -> Call:
    if (
        problem.emissions.is_cpu
        and may_skip_dispatcher(problem[:-1])
        and choose_backend(_CPU) == "cpu"
        and cast(Any, load_backend("cpu")).accepts(problem)  # Much quicker than the checks below.
    ):
        return Call(problem, "cpu", True)
    problem = promote_scores(problem)
    check_problem(problem)
    backend = choose_backend(problem.emissions.device)
    if backend == "reference":
        return Call(problem, backend, True)
    if not takes(backend, "constraints"):
        problem = lowering.apply_constraints(problem)
    if not takes(backend, "chain"):
        problem = lowering.chain_as_tree(problem)
    if problem.edge_types is not None and not takes(backend, "edge_types"):
        if problem.emissions.is_cpu and not torch.compiler.is_compiling():
            check_indices(problem)
        problem = lowering.gather_tables(problem)
    if not may_skip_dispatcher(problem[:-1]):
        return Call(problem, backend, False)
    # Copied here, a strided tensor is copied once for both passes.
    return Call(Problem._make([*make_dense(problem[:-1]), problem.reverse]), backend, True)
