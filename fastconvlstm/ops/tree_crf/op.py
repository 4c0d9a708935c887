"""Checks a problem and hands it to a back end."""

from torch import Tensor

from fastconvlstm.ops.tree_crf import reference
from fastconvlstm.ops.tree_crf.checks import check_problem
from fastconvlstm.ops.tree_crf.problem import Problem


def value(problem: Problem) -> Tensor:
    check_problem(problem)
    return reference.value(problem)


def marginals(problem: Problem) -> Tensor:
    check_problem(problem)
    return reference.marginals(problem)


def decode(problem: Problem) -> Tensor:
    check_problem(problem)
    return reference.decode(problem)
