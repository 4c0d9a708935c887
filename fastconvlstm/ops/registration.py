"""Makes a `Definition` callable: picks the way to its kernels, and differentiates it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.profiler import record_function

from fastconvlstm.ops.deferral import enter_loop, join
from fastconvlstm.ops.definition import Definition
from fastconvlstm.ops.direct import may_skip_dispatcher, needs_gradients
from fastconvlstm.ops.library import TorchOps, contiguous
from fastconvlstm.ops.routes import Route, is_explaining, record, warn_slow
from fastconvlstm.ops.torch_internals import (
    active_transform,
    bare_apply,
    is_graph_retained,
    is_legacy_batched,
    is_profiling,
    no_autocast,
)
from fastconvlstm.ops.weight_cache import Slot

# Makes a named tuple faster than its constructor does.
_new_tuple: Callable[[Any, Any], Any] = tuple.__new__


class Op:
    """A registered op. Calling it with its operands and options gives its results."""

    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        self._operand_count = len(definition.operands._fields)
        self._gradient_count = len(definition.gradients._fields)
        self._torch_ops = TorchOps(definition, self._run_composite)

        def backward(ctx: Any, *grad_results: Any) -> Any:  # Compiled autograd refuses a method.
            return self._backward(ctx, grad_results)

        # The class's name is the one that `grad_fn` and anomaly detection show.
        methods = {"forward": staticmethod(self._record), "backward": staticmethod(backward)}
        name = definition.name.title().replace("_", "")
        self._apply = bare_apply(type(name, (torch.autograd.Function,), methods))

    def __call__(self, operands: Any, options: Any) -> Any:
        """Checks the call and runs it, differentiably, on the back end that the options name."""
        self.definition.check(operands, options)  # The dispatcher's complaints are harder to read.
        if options.backend == "reference" or may_skip_dispatcher(operands):
            return self.run_directly(operands, options)
        return self._torch_ops.call(operands, options)

    def run_directly(self, operands: Any, options: Any) -> Any:
        """Runs a call that has passed the definition's check and `may_skip_dispatcher`.

        Under an `active_transform`, its back end must be the reference.
        """
        definition = self.definition
        if options.backend == "reference":
            return self._run_reference(operands, options)
        slot = None if definition.find_slot is None else definition.find_slot(operands)
        sources = operands[: self._gradient_count]
        if needs_gradients(sources):
            loop, ticket = enter_loop(definition.deferral, operands, options)
            results = self._apply(*sources, ticket, (operands, options, True, slot, loop))
            return _new_tuple(definition.results, results)
        return self._run_forward(operands, options, None, slot)

    def _run_composite(self, operands: Any, options: Any) -> Any:
        if (
            options.backend == "reference"
            or active_transform()
            or self.definition.declines(operands, options)
        ):
            return self._run_reference(operands, options)
        sources = operands[: self._gradient_count]
        if needs_gradients(sources):
            return self._apply(*sources, None, (operands, options, False, None, None))
        return self._torch_ops.forward(operands, options, False)[0]

    def _run_reference(self, operands: Any, options: Any) -> Any:
        if not is_compiling():
            self._report_reference(operands, options, "forward", active_transform())
        return self.definition.reference(operands, options)

    def _report_reference(
        self, operands: Any, options: Any, pass_name: str, cause: str | None
    ) -> None:
        definition = self.definition
        name = definition.route_name(operands, options) if definition.route_name else None
        name = name or definition.name
        fallback = cause and f"the kernels cannot serve {cause}"
        if is_explaining():
            why = fallback or definition.why_reference(operands, options)
            record(Route(name, pass_name, "reference", "plain PyTorch", None, why))
        if fallback and definition.reference_is_slow:
            warn_slow(name, f"{fallback}, so plain PyTorch does")

    def _run_forward(self, operands: Any, options: Any, saved: Any, slot: Slot | None) -> Any:
        definition = self.definition
        results = definition.allocate_results(operands, options)
        if is_profiling():
            with record_function(f"fastconvlstm::{definition.name}_forward"):
                definition.forward(operands, options, results, saved, slot)
        else:
            definition.forward(operands, options, results, saved, slot)
        return results

    def _record(self, ctx: Any, *arguments: Any) -> tuple[Tensor | None, ...]:
        """The forward pass of a call that needs gradients.

        Its arguments are the differentiable operands, a ticket of `deferral` or None, and the call.
        """
        operands, options, is_direct, slot, ctx.loop = arguments[-1]
        if is_direct:
            saved = self.definition.allocate_saved(operands, options)
            results = self._run_forward(operands, options, saved, slot)
        else:
            results, saved = self._torch_ops.forward(operands, options, True)
        ctx.options, ctx.slot = options, slot
        ctx.save_for_backward(*operands, *saved)
        ctx.set_materialize_grads(False)
        return tuple(results)

    def _backward(self, ctx: Any, grad_results: Sequence[Any]) -> tuple[Tensor | None, ...]:
        definition, tensors = self.definition, ctx.saved_tensors
        options, slot, wanted = ctx.options, ctx.slot, ctx.needs_input_grad[:-2]
        if slot is not None and not is_compiling() and not is_graph_retained():
            ctx.slot = None  # Freed with the saved tensors, although the node may live on.
        for gradient in grad_results:
            if gradient is not None:
                break
        else:
            return (None,) * (len(wanted) + 2)

        cause = "a second derivative" if torch.is_grad_enabled() else active_transform()
        operand_values, saved_values = (
            tensors[: self._operand_count],
            tensors[self._operand_count :],
        )
        if cause is not None or not may_skip_dispatcher((*tensors, *grad_results)):
            operands, saved = definition.operands(*operand_values), definition.saved(*saved_values)
            incoming = definition.results(*map(_dense, grad_results))
            if cause is None and not _are_batched(incoming):
                found = self._torch_ops.backward(operands, options, saved, incoming, wanted)
            else:
                self._report_reference(operands, options, "backward", cause or "batched gradients")
                found = self._differentiate_reference(operands, options, incoming, wanted)
            return (*found, None, None)

        operands = _new_tuple(definition.operands, operand_values)
        saved = _new_tuple(definition.saved, contiguous(saved_values))
        incoming = _new_tuple(definition.results, grad_results)
        backward: Callable[..., Any] = definition.backward
        deferred = () if ctx.loop is None else ctx.loop.start_backward()
        if deferred and definition.deferral:
            backward = definition.deferral.backward
            wanted = [flag and position not in deferred for position, flag in enumerate(wanted)]
        gradients = definition.allocate_gradients(operands, options, wanted)
        if is_profiling():
            with record_function(f"fastconvlstm::{definition.name}_backward"):
                factors = backward(operands, options, saved, incoming, gradients, slot)
        else:
            factors = backward(operands, options, saved, incoming, gradients, slot)
        return (*gradients, join(factors) if deferred else None, None)

    def _differentiate_reference(
        self, operands: Any, options: Any, incoming: Any, wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        """Slower than the kernels, but open to further differentiation and to transforms."""
        with torch.enable_grad(), no_autocast():
            # Aliases keep apart operands that are one tensor, or were computed from one another.
            aliases: list[Any] = [each if each is None else each.view_as(each) for each in operands]
            results = self.definition.reference(operands._make(aliases), options)
        used = [
            (result, gradient)
            for result, gradient in zip(results, incoming, strict=True)
            if gradient is not None and result.requires_grad
        ]
        found = iter(
            torch.autograd.grad(
                [result for result, _ in used],
                [alias for alias, is_wanted in zip(aliases, wanted, strict=False) if is_wanted],
                [gradient for _, gradient in used],
                create_graph=torch.is_grad_enabled(),
                allow_unused=True,
            )
        )
        return [next(found) if is_wanted else None for is_wanted in wanted]


def _dense(gradient: Tensor | None) -> Tensor | None:
    """A gradient is sparse after ``gather(sparse_grad=True)``, for instance."""
    return gradient if gradient is None or gradient.layout == torch.strided else gradient.to_dense()


def _are_batched(incoming: Any) -> bool:
    return not is_compiling() and any(
        gradient is not None and is_legacy_batched(gradient) for gradient in incoming
    )
