"""Checks a call, and chooses its back end and its way there."""

import functools
import importlib
from typing import Any, cast

import torch

from fastconvlstm.ops.arguments import check_choice
from fastconvlstm.ops.backends import choose_backend
from fastconvlstm.ops.crf.checks import check_problem, promote_scores
from fastconvlstm.ops.crf.problem import Backend, Problem
from fastconvlstm.ops.direct import may_skip_dispatcher

# A checked problem, its back end, and whether the call goes around the dispatcher. It is a plain
# tuple because a tiny call would notice the making of a named one.
Call = tuple[Problem, str, bool]

_CPU = torch.device("cpu")


@functools.cache
def load_backend(name: str) -> Backend:
    check_choice("backend", name, ("cpu", "triton"))
    # Imported on first use, since triton is slow to load, and either may be absent.
    return cast(Backend, importlib.import_module(f"{__package__}.{name}"))


def choose_route(problem: Problem) -> Call:
    is_direct = may_skip_dispatcher(problem[:-1])
    if is_direct and problem.emissions.is_cpu and choose_backend(_CPU) == "cpu":
        cpu: Any = load_backend("cpu")
        if cpu.accepts(problem):  # In a quarter of the time of the checks below.
            return problem, "cpu", True
    problem = promote_scores(problem)
    check_problem(problem)
    backend = choose_backend(problem.emissions.device)
    return problem, backend, is_direct or backend == "reference"
