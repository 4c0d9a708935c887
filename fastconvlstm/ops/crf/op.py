"""Sends each call to its back end, and tells autograd how to differentiate it.

Calls that nothing is watching go around the dispatcher, which would cost a small CRF more than its
kernels do.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastconvlstm.ops.arguments import check_choice, check_count
from fastconvlstm.ops.backends import choose_backend, may_skip_dispatcher
from fastconvlstm.ops.crf import library, lowering, passes, reference
from fastconvlstm.ops.crf.checks import REDUCTIONS, check_indices, check_problem, promote_scores
from fastconvlstm.ops.crf.passes import Query
from fastconvlstm.ops.crf.problem import ALL_FEATURES, Problem

_FIELDS = len(Problem._fields)
_SCORES = 4
_CPU = torch.device("cpu")


def value(problem: Problem, reduction: str = "none") -> Tensor:
    """The loss of each sample, or its log-partition if there are no labels."""
    check_choice("reduction", reduction, REDUCTIONS)
    return _run(passes.VALUE, problem, reduction)


def marginals(problem: Problem) -> Tensor:
    return _run(passes.MARGINALS, problem)


def pair_marginals(problem: Problem) -> Tensor:
    return _run(passes.PAIR_MARGINALS, problem)


def entropy(problem: Problem) -> Tensor:
    return _run(passes.ENTROPY, problem)


def decode(problem: Problem) -> Tensor:
    problem, backend, is_direct = _route(problem)
    if backend == "reference":
        return reference.decode(problem)
    return passes.decode(problem, backend) if is_direct else library.decode_op(*problem, backend)


@torch.no_grad()
def topk(problem: Problem, k: int) -> tuple[Tensor, Tensor]:
    check_count("k", k)
    problem, backend, is_direct = _route(problem)
    if backend == "reference":
        return reference.topk(problem, k)
    return passes.topk(problem, backend, k) if is_direct else library.topk_op(*problem, backend, k)


def sample(problem: Problem, num_samples: int, generator: torch.Generator | None) -> Tensor:
    check_count("num_samples", num_samples)
    problem = promote_scores(problem)
    check_problem(problem)
    emissions = problem.emissions
    shape = (emissions.shape[0], num_samples, emissions.shape[1])
    source: dict[str, Any] = {} if generator is None else {"generator": generator}
    noise = torch.rand(shape, dtype=emissions.dtype, device=emissions.device, **source)
    return draw(problem, noise)


def draw(problem: Problem, noise: Tensor) -> Tensor:
    """The samples that uniform `noise`, (batch, draws, nodes), picks."""
    problem, backend, is_direct = _route(problem)
    if backend == "reference":
        return reference.sample(problem, noise)
    if is_direct:
        return passes.sample(problem, backend, noise)
    return library.sample_op(*problem, backend, noise)


def _features(backend: str) -> frozenset[str]:
    return passes.load_backend(backend).FEATURES


_features._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _route(problem: Problem) -> tuple[Problem, str, bool]:
    """The problem checked and converted, its back end, and whether to call a pass directly."""
    problem = promote_scores(problem)
    check_problem(problem)
    backend = choose_backend(problem.emissions.device)
    if backend == "reference":
        return problem, backend, False
    if (features := _features(backend)) != ALL_FEATURES:
        if problem.edge_types is not None and "edge_types" not in features:
            if problem.emissions.is_cpu and not torch.compiler.is_compiling():
                check_indices(problem)
        problem = lowering.lower(problem, features)
    if not may_skip_dispatcher(problem[:-1]):
        return problem, backend, False
    return Problem._make(passes.make_dense(problem)), backend, True


def _run(query: Query, problem: Problem, *options: str) -> Any:
    problem, backend, is_direct = _route(problem)
    if backend == "reference":
        return query.reference(problem, *options)
    if problem.label_sets is not None and "label_sets" not in _features(backend):
        gold = value(lowering.restrict_to_label_sets(problem))
        losses = lowering.loss_from_totals(value(problem._replace(label_sets=None)), gold)
        return lowering.reduce_losses(losses, *options)
    scores = problem[:_SCORES]
    save = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in scores)
    if not is_direct:
        return library.query_ops[query.op_name][0](*problem, backend, save, *options)[0]
    if save:
        return _Direct.apply(*scores, (query, problem, backend, options))
    return passes.forward(query, problem, backend, False, *options)[0]


def _through_reference(
    query: Query, problem: Problem, options: Sequence[str], wanted: Sequence[bool], grad: Tensor
) -> Sequence[Tensor | None]:
    """Gradients that can be differentiated again."""
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases keep apart scores that are the same tensor or were computed from one another.
        aliases: list[Any] = [x if x is None else x.view_as(x) for x in problem[:_SCORES]]
        result = query.reference(Problem._make([*aliases, *problem[_SCORES:]]), *options)
    inputs = [alias for alias, is_wanted in zip(aliases, wanted, strict=True) if is_wanted]
    found = iter(torch.autograd.grad(result, inputs, grad, create_graph=again, allow_unused=True))
    return [next(found) if is_wanted else None for is_wanted in wanted]


def _differentiate(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    (query, backend, options), needed = ctx.how, ctx.needs_input_grad
    *fields, saved = ctx.saved_tensors
    problem, wanted = Problem(*fields), needed[:_SCORES]
    if grad is None:
        return (None,) * len(needed)
    forward_op, backward_op = library.query_ops[query.op_name]
    is_direct = may_skip_dispatcher((saved, grad))
    if torch.is_grad_enabled() or (
        is_direct and not passes.has_kernel(backend, query.backward_kernel)
    ):
        found = _through_reference(query, problem, options, wanted, grad)
    else:
        if saved is None:  # A graph that was captured without gradients is now being trained.
            saved = forward_op(*problem, backend, True, *options)[1]
        if is_direct:
            problem = Problem._make(passes.make_dense(problem))
            saved, grad = passes.make_dense((saved, grad))
            found = passes.backward(query, problem, backend, saved, grad, wanted, *options)
        else:
            found = backward_op(*problem, backend, saved, grad, wanted, *options)
    return tuple([found[at] if is_needed else None for at, is_needed in enumerate(needed)])


class _Direct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        query, problem, backend, options = inputs[_SCORES]
        result, saved = passes.forward(query, problem, backend, True, *options)
        ctx.how = query, backend, options
        ctx.save_for_backward(*problem[:-1], saved)
        return result

    backward = staticmethod(_differentiate)  # type: ignore[assignment]


def _register_autograd(query: Query) -> None:
    def set_up(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        backend, save, *options = inputs[_FIELDS:]
        ctx.how = query, backend, options
        ctx.save_for_backward(*inputs[: _FIELDS - 1], output[1] if save else None)
        ctx.mark_non_differentiable(output[1])
        ctx.set_materialize_grads(False)

    forward_op = library.query_ops[query.op_name][0]
    torch.library.register_autograd(
        forward_op, _differentiate, setup_context=set_up, lib=library.library
    )


for _query in passes.QUERIES:
    _register_autograd(_query)
