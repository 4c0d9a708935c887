"""Registers the passes as torch ops, with their fake and autograd rules.

An op cannot return None, so an absent result is an empty tensor. Calls that nothing is watching
go around the dispatcher, which would cost a small CRF more than its kernels do.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastconvlstm.ops.arguments import check_dtype, check_shape, check_tensor
from fastconvlstm.ops.backends import check_backend_device, choose_backend, may_skip_dispatcher
from fastconvlstm.ops.tree_crf import passes, reference
from fastconvlstm.ops.tree_crf.checks import check_problem
from fastconvlstm.ops.tree_crf.problem import Problem

_CALL_SCHEMA = (
    "Tensor emissions, Tensor transitions, Tensor? start, Tensor parents, Tensor? mask, "
    "Tensor? num_labels, Tensor? labels, str backend"
)
_FIELDS = len(Problem._fields)
_SCORES = 3

_library = torch.library.Library("fastconvlstm", "FRAGMENT")


def value(problem: Problem, reduction: str = "none") -> Tensor:
    """The loss of each sample, or its log-partition if there are no labels."""
    backend = _check_and_choose(problem)
    save = _needs_gradient(problem)
    if backend == "reference":
        values = reference.value(problem)
    elif not may_skip_dispatcher(problem):
        values = _value_op(*problem, backend, save)[0]
    elif save:
        return _DirectValue.apply(*problem[:_SCORES], (problem, backend, reduction))
    else:
        values = passes.forward(problem, backend, False)[0]
    return _reduce(values, reduction)


def _reduce(values: Tensor, reduction: str) -> Tensor:
    if reduction == "none":
        return values
    return values.mean() if reduction == "mean" and values.shape[0] > 0 else values.sum()


def marginals(problem: Problem) -> Tensor:
    backend = _check_and_choose(problem)
    if backend == "reference":
        return reference.marginals(problem)
    if _needs_gradient(problem) or not may_skip_dispatcher(problem):
        return _marginals_op(*problem, backend)
    return passes.marginals(problem, backend)


def decode(problem: Problem) -> Tensor:
    backend = _check_and_choose(problem)
    if backend == "reference":
        return reference.decode(problem)
    if may_skip_dispatcher(problem):
        return passes.decode(problem, backend)
    return _decode_op(*problem, backend)


def _check_and_choose(problem: Problem) -> str:
    check_problem(problem)
    return choose_backend(problem.emissions.device)


def _needs_gradient(problem: Problem) -> bool:
    emissions, transitions, start = problem[:3]
    return torch.is_grad_enabled() and (
        emissions.requires_grad
        or transitions.requires_grad
        or (start is not None and start.requires_grad)
    )


def _register(
    name: str, rest_of_schema: str, run: Callable[..., Any], allocate: Callable[..., Any]
) -> Any:
    """Both functions take a checked problem, the back end's name and the remaining arguments."""

    takes_labels = name in ("tree_crf", "tree_crf_backward")

    def checked(function: Callable[..., Any], is_real: bool) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            problem, backend = Problem(*arguments[:_FIELDS]), arguments[_FIELDS]
            check_problem(problem)
            if problem.labels is not None and not takes_labels:
                raise ValueError(f"labels: expected None for {name}, got a tensor")
            if is_real:
                check_backend_device(backend, problem.emissions.device)
            results = function(problem, *arguments[_FIELDS:])
            if isinstance(results, Tensor):
                return results
            return tuple(problem.emissions.new_empty(0) if x is None else x for x in results)

        return call

    _library.define(f"{name}({_CALL_SCHEMA}{rest_of_schema}", tags=torch.Tag.pt2_compliant_tag)
    _library.impl(name, checked(run, True), "CompositeExplicitAutograd")
    op = getattr(torch.ops.fastconvlstm, name).default
    torch.library.register_fake(op, checked(allocate, False), lib=_library)
    return op


def _check_incoming(name: str, tensor: Tensor, like: Tensor, shape: Sequence[int]) -> None:
    check_tensor(name, tensor, like.device)
    check_dtype(name, tensor, (like.dtype,))
    check_shape(name, tensor, tuple(shape), "like the forward op's result")


def _backward(
    problem: Problem, backend: str, saved: Tensor, grad_values: Tensor, wanted: Sequence[bool]
) -> Sequence[Tensor | None]:
    emissions = problem.emissions
    _check_incoming("saved", saved, emissions, [passes.load_backend(backend).saved_size(problem)])
    _check_incoming("grad_values", grad_values, emissions, emissions.shape[:1])
    return passes.backward(problem, backend, saved, grad_values, wanted)


def _marginals_backward(
    problem: Problem, backend: str, grad_marginals: Tensor, wanted: Sequence[bool]
) -> Sequence[Tensor | None]:
    _check_incoming("grad_marginals", grad_marginals, problem.emissions, problem.emissions.shape)
    return passes.marginals_backward(problem, backend, grad_marginals, wanted)


_value_op = _register(
    "tree_crf",
    ", bool save) -> (Tensor values, Tensor saved)",
    passes.forward,
    passes.allocate_values,
)
_backward_op = _register(
    "tree_crf_backward",
    ", Tensor saved, Tensor grad_values, bool[] wanted) -> (Tensor, Tensor, Tensor)",
    _backward,
    lambda problem, *rest: passes.allocate_gradients(problem, rest[-1]),
)
_marginals_op = _register(
    "tree_crf_marginals",
    ") -> Tensor",
    passes.marginals,
    lambda problem, _: passes.allocate_like(problem.emissions),
)
_marginals_backward_op = _register(
    "tree_crf_marginals_backward",
    ", Tensor grad_marginals, bool[] wanted) -> (Tensor, Tensor, Tensor)",
    _marginals_backward,
    lambda problem, *rest: passes.allocate_gradients(problem, rest[-1]),
)
_decode_op = _register(
    "tree_crf_decode",
    ") -> Tensor",
    passes.decode,
    lambda problem, _: passes.allocate_labels(problem),
)


def _through_reference(
    function: Callable[[Problem], Tensor], problem: Problem, wanted: Sequence[bool], grad: Tensor
) -> Sequence[Tensor | None]:
    """Gradients that can be differentiated again."""
    # Aliases keep apart scores that are the same tensor or were computed from one another.
    aliases: list[Any] = [x if x is None else x.view_as(x) for x in problem[:_SCORES]]
    result = function(Problem._make([*aliases, *problem[_SCORES:]]))
    inputs = [alias for alias, is_wanted in zip(aliases, wanted, strict=True) if is_wanted]
    found = iter(torch.autograd.grad(result, inputs, grad, create_graph=True, allow_unused=True))
    return [next(found) if is_wanted else None for is_wanted in wanted]


def _of_inputs(ctx: Any, gradients: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    return tuple(
        [gradients[at] if is_wanted else None for at, is_wanted in enumerate(ctx.needs_input_grad)]
    )


def _differentiate_value(
    ctx: Any, grad_values: Tensor | None, *_: Any
) -> tuple[Tensor | None, ...]:
    *fields, saved = ctx.saved_tensors
    problem, wanted = Problem._make(fields), ctx.needs_input_grad[:_SCORES]
    if grad_values is None:
        return _of_inputs(ctx, [None] * _SCORES)
    if torch.is_grad_enabled():
        return _of_inputs(ctx, _through_reference(reference.value, problem, wanted, grad_values))
    if saved is None:  # A graph that was captured without gradients is now being trained.
        saved = _value_op(*problem, ctx.backend, True)[1]
    if may_skip_dispatcher((saved, grad_values)):
        return _of_inputs(ctx, passes.backward(problem, ctx.backend, saved, grad_values, wanted))
    return _of_inputs(ctx, _backward_op(*problem, ctx.backend, saved, grad_values, wanted))


def _differentiate_marginals(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    problem, wanted = Problem._make(ctx.saved_tensors), ctx.needs_input_grad[:_SCORES]
    if torch.is_grad_enabled():
        return _of_inputs(ctx, _through_reference(reference.marginals, problem, wanted, grad))
    return _of_inputs(ctx, _marginals_backward_op(*problem, ctx.backend, grad, wanted))


def _set_up_value(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    *problem, ctx.backend, save = inputs
    ctx.save_for_backward(*problem, output[1] if save else None)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _set_up_marginals(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    *problem, ctx.backend = inputs
    ctx.save_for_backward(*problem)


class _DirectValue(torch.autograd.Function):
    """The op and its reduction as one node of the graph."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        problem, ctx.backend, ctx.reduction = inputs[_SCORES]
        values, saved = passes.forward(problem, ctx.backend, True)
        ctx.save_for_backward(*problem, saved)
        ctx.batch = values.shape[0]
        return _reduce(values, ctx.reduction)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if ctx.reduction != "none":
            grad = grad.expand(ctx.batch) / (ctx.batch if ctx.reduction == "mean" else 1)
        return _differentiate_value(ctx, grad)


torch.library.register_autograd(
    _value_op, _differentiate_value, setup_context=_set_up_value, lib=_library
)
torch.library.register_autograd(
    _marginals_op, _differentiate_marginals, setup_context=_set_up_marginals, lib=_library
)
