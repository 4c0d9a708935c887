"""Sends each call to its back end, and tells autograd how to differentiate it.

Calls that nothing is watching go around the dispatcher, which would cost a small CRF more than its
kernels do.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastconvlstm.ops.backends import choose_backend, may_skip_dispatcher
from fastconvlstm.ops.crf import cpu, library, passes, reference
from fastconvlstm.ops.crf.checks import check_problem, promote_scores
from fastconvlstm.ops.crf.problem import Gradients, Problem

_FIELDS = len(Problem._fields)
_SCORES = 3
_CPU = torch.device("cpu")


class _Differentiable(NamedTuple):
    """The forms of a call that has gradients. Each takes the call's options last."""

    reference: Callable[..., Tensor]
    forward: Callable[..., tuple[Tensor, Tensor | None]]
    backward: Callable[..., Gradients]
    forward_op: Any
    backward_op: Any


_VALUE = _Differentiable(
    reference.value, passes.forward, passes.backward, library.value_op, library.backward_op
)
_MARGINALS = _Differentiable(
    reference.marginals,
    passes.marginals,
    passes.marginals_backward,
    library.marginals_op,
    library.marginals_backward_op,
)


def value(problem: Problem, reduction: str = "none") -> Tensor:
    """The loss of each sample, or its log-partition if there are no labels."""
    return _run(_VALUE, problem, reduction)


def marginals(problem: Problem) -> Tensor:
    return _run(_MARGINALS, problem)


def decode(problem: Problem) -> Tensor:
    problem, backend, is_direct = _route(problem)
    if backend == "reference":
        return reference.decode(problem)
    return passes.decode(problem, backend) if is_direct else library.decode_op(*problem, backend)


def _route(problem: Problem) -> tuple[Problem, str, bool]:
    """The problem checked and converted, its back end, and whether to call a pass directly."""
    if (
        may_skip_dispatcher(problem)
        and getattr(problem.emissions, "is_cpu", False)
        and choose_backend(_CPU) == "cpu"
        and cpu.accepts(problem)  # In a fraction of the time of the checks below.
    ):
        return problem, "cpu", True
    problem = promote_scores(problem)
    check_problem(problem)
    backend = choose_backend(problem.emissions.device)
    if backend == "reference" or not may_skip_dispatcher(problem):
        return problem, backend, False
    return Problem._make(passes.make_dense(problem)), backend, True


def _run(call: _Differentiable, problem: Problem, *options: str) -> Any:
    problem, backend, is_direct = _route(problem)
    if backend == "reference":
        return call.reference(problem, *options)
    emissions, transitions, start = problem[:3]
    save = torch.is_grad_enabled() and (
        emissions.requires_grad
        or transitions.requires_grad
        or (start is not None and start.requires_grad)
    )
    if not is_direct:
        return call.forward_op(*problem, backend, save, *options)[0]
    if save:
        return _Direct.apply(emissions, transitions, start, (call, problem, backend, options))
    return call.forward(problem, backend, False, *options)[0]


def _through_reference(
    function: Callable[..., Tensor],
    problem: Problem,
    options: Sequence[str],
    wanted: Sequence[bool],
    grad: Tensor,
) -> Sequence[Tensor | None]:
    """Gradients that can be differentiated again."""
    # Aliases keep apart scores that are the same tensor or were computed from one another.
    aliases: list[Any] = [x if x is None else x.view_as(x) for x in problem[:_SCORES]]
    result = function(Problem._make([*aliases, *problem[_SCORES:]]), *options)
    inputs = [alias for alias, is_wanted in zip(aliases, wanted, strict=True) if is_wanted]
    found = iter(torch.autograd.grad(result, inputs, grad, create_graph=True, allow_unused=True))
    return [next(found) if is_wanted else None for is_wanted in wanted]


def _differentiate(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    (call, backend, options), needed = ctx.how, ctx.needs_input_grad
    *fields, saved = ctx.saved_tensors
    problem, wanted = Problem._make(fields), needed[:_SCORES]
    if grad is None:
        return (None,) * len(needed)
    if torch.is_grad_enabled():
        found = _through_reference(call.reference, problem, options, wanted, grad)
    else:
        if saved is None:  # A graph that was captured without gradients is now being trained.
            saved = call.forward_op(*problem, backend, True, *options)[1]
        if may_skip_dispatcher((saved, grad)):
            if not (backend == "cpu" and cpu.accepts(problem)):  # A hook may have changed them.
                problem = Problem._make(passes.make_dense(problem))
            saved, grad = passes.make_dense((saved, grad))
            found = call.backward(problem, backend, saved, grad, wanted, *options)
        else:
            found = call.backward_op(*problem, backend, saved, grad, wanted, *options)
    return tuple([found[at] if is_needed else None for at, is_needed in enumerate(needed)])


class _Direct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        call, problem, backend, options = inputs[_SCORES]
        result, saved = call.forward(problem, backend, True, *options)
        ctx.how = call, backend, options
        ctx.save_for_backward(*problem, saved)
        return result

    backward = staticmethod(_differentiate)  # type: ignore[assignment]


def _register_autograd(call: _Differentiable) -> None:
    def set_up(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        backend, save, *options = inputs[_FIELDS:]
        ctx.how = call, backend, options
        ctx.save_for_backward(*inputs[:_FIELDS], output[1] if save else None)
        ctx.mark_non_differentiable(output[1])
        ctx.set_materialize_grads(False)

    torch.library.register_autograd(
        call.forward_op, _differentiate, setup_context=set_up, lib=library.library
    )


_register_autograd(_VALUE)
_register_autograd(_MARGINALS)
