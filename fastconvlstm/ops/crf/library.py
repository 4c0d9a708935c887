"""Registers the passes as torch ops, with their fake rules.

An op cannot return None, so an absent result is an empty tensor.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastconvlstm.ops.arguments import check_choice, check_dtype, check_shape, check_tensor
from fastconvlstm.ops.backends import check_backend_device
from fastconvlstm.ops.crf import passes
from fastconvlstm.ops.crf.checks import REDUCTIONS, check_problem
from fastconvlstm.ops.crf.problem import Gradients, Problem

_CALL_SCHEMA = (
    "Tensor emissions, Tensor transitions, Tensor? start, Tensor parents, Tensor? mask, "
    "Tensor? num_labels, Tensor? labels, str backend"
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
            elif problem.labels is not None:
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
    check_shape(name, tensor, tuple(shape), "like the forward op's result")
    return passes.make_dense([tensor])[0]


def _saved(saved: Tensor, problem: Problem, backend: str, of_marginals: bool) -> Tensor:
    size = passes.load_backend(backend).saved_size(problem, of_marginals)
    return _incoming("saved", saved, problem, [size])


def _backward(
    problem: Problem,
    backend: str,
    saved: Tensor,
    grad: Tensor,
    wanted: Sequence[bool],
    reduction: str,
) -> Gradients:
    saved = _saved(saved, problem, backend, False)
    grad = _incoming("grad_values", grad, problem, passes.values_shape(problem, reduction))
    return passes.backward(problem, backend, saved, grad, wanted, reduction)


def _marginals_backward(
    problem: Problem, backend: str, saved: Tensor, grad: Tensor, wanted: Sequence[bool]
) -> Gradients:
    saved = _saved(saved, problem, backend, True)
    grad = _incoming("grad_marginals", grad, problem, problem.emissions.shape)
    return passes.marginals_backward(problem, backend, saved, grad, wanted)


def _allocate_gradients(
    problem: Problem, backend: str, saved: Tensor, grad: Tensor, wanted: Sequence[bool], *_: Any
) -> Gradients:
    return passes.allocate_gradients(problem, wanted)


value_op = _register(
    "tree_crf",
    ", bool save, str reduction) -> (Tensor values, Tensor saved)",
    passes.forward,
    passes.allocate_values,
)
backward_op = _register(
    "tree_crf_backward",
    ", Tensor saved, Tensor grad_values, bool[] wanted, str reduction) -> (Tensor, Tensor, Tensor)",
    _backward,
    _allocate_gradients,
)
marginals_op = _register(
    "tree_crf_marginals",
    ", bool save) -> (Tensor marginals, Tensor saved)",
    passes.marginals,
    passes.allocate_marginals,
)
marginals_backward_op = _register(
    "tree_crf_marginals_backward",
    ", Tensor saved, Tensor grad_marginals, bool[] wanted) -> (Tensor, Tensor, Tensor)",
    _marginals_backward,
    _allocate_gradients,
)
decode_op = _register(
    "tree_crf_decode",
    ") -> Tensor",
    passes.decode,
    lambda problem, _: passes.allocate_labels(problem),
)
