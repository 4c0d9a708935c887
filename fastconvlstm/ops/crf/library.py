"""Registers the passes as torch ops, with their fake rules.

An op cannot return None, so an absent result is an empty tensor.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastconvlstm.ops.arguments import (
    check_choice,
    check_count,
    check_dtype,
    check_shape,
    check_tensor,
)
from fastconvlstm.ops.backends import check_backend_device
from fastconvlstm.ops.crf import passes
from fastconvlstm.ops.crf.checks import REDUCTIONS, check_problem
from fastconvlstm.ops.crf.problem import Gradients, Problem

_CALL_SCHEMA = (
    "Tensor emissions, Tensor transitions, "
    + "".join(f"Tensor? {name}, " for name in Problem._fields[2:-1])
    + "bool reverse, str backend"
)
_FIELDS = len(Problem._fields)

library = torch.library.Library("fastconvlstm", "FRAGMENT")


def _register(
    name: str, rest_of_schema: str, run: Callable[..., Any], allocate: Callable[..., Any]
) -> Any:
    """Both functions take a checked problem, the back end's name and the remaining arguments."""

    is_of_values = name in ("tree_crf", "tree_crf_backward")

    def checked(function: Callable[..., Any], is_real: bool) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            problem, backend = Problem(*arguments[:_FIELDS]), arguments[_FIELDS]
            check_problem(problem)
            if is_of_values:
                check_choice("reduction", arguments[-1], REDUCTIONS)
            elif problem.labels is not None or problem.label_sets is not None:
                raise ValueError(f"labels: expected None for {name}, got a tensor")
            if is_real:
                check_backend_device(backend, problem.emissions.device)
                problem = Problem._make(passes.make_dense(problem))
            results = function(problem, *arguments[_FIELDS:])
            if isinstance(results, Tensor):
                return results
            return tuple(problem.emissions.new_empty(0) if x is None else x for x in results)

        return call

    library.define(f"{name}({_CALL_SCHEMA}{rest_of_schema}", tags=torch.Tag.pt2_compliant_tag)
    library.impl(name, checked(run, True), "CompositeExplicitAutograd")
    op = getattr(torch.ops.fastconvlstm, name).default
    torch.library.register_fake(op, checked(allocate, False), lib=library)
    return op


def _incoming(name: str, tensor: Tensor, problem: Problem, shape: Sequence[int]) -> Tensor:
    check_tensor(name, tensor, problem.emissions.device)
    check_dtype(name, tensor, (problem.emissions.dtype,))
    check_shape(name, tensor, tuple(shape), "as the problem implies")
    return passes.make_dense([tensor])[0]


def _register_query(query: passes.Query) -> tuple[Any, Any]:
    def backward(
        problem: Problem, backend: str, saved: Tensor, grad: Tensor, wanted: Any, *options: str
    ) -> Gradients:
        saved = _incoming("saved", saved, problem, [passes.saved_size(query, problem, backend)])
        grad = _incoming("grad", grad, problem, passes.result_shape(query, problem, *options))
        return passes.backward(query, problem, backend, saved, grad, wanted, *options)

    options = ", str reduction" if query is passes.VALUE else ""
    return _register(
        query.op_name,
        f", bool save{options}) -> (Tensor result, Tensor saved)",
        functools.partial(passes.forward, query),
        functools.partial(passes.allocate_result, query),
    ), _register(
        f"{query.op_name}_backward",
        f", Tensor saved, Tensor grad, bool[] wanted{options}) -> (Tensor, Tensor, Tensor, Tensor)",
        backward,
        lambda problem, backend, saved, grad, wanted, *_: passes.allocate_gradients(
            problem, wanted
        ),
    )


def _sample(problem: Problem, backend: str, noise: Tensor) -> Tensor:
    batch, nodes, _ = problem.emissions.shape
    noise = _incoming("noise", noise, problem, (batch, *noise.shape[1:2], nodes))
    return passes.sample(problem, backend, noise)


def _topk(problem: Problem, backend: str, k: int) -> tuple[Tensor, Tensor]:
    check_count("k", k)
    return passes.topk(problem, backend, k)


query_ops = {query.op_name: _register_query(query) for query in passes.QUERIES}
decode_op = _register(
    "tree_crf_decode",
    ") -> Tensor",
    passes.decode,
    lambda problem, _: passes.allocate_labels(problem),
)
sample_op = _register(
    "tree_crf_sample",
    ", Tensor noise) -> Tensor",
    _sample,
    lambda problem, _, noise: passes.allocate_labels(problem, noise.shape[1]),
)
topk_op = _register(
    "tree_crf_topk",
    ", SymInt k) -> (Tensor scores, Tensor labels)",
    _topk,
    lambda problem, _, k: passes.allocate_topk(problem, k),
)
