"""Finds a weight's gradient once for many steps of a loop, instead of once for each.

That gradient is a product of two *factors*: a convolution's input and the gradient of its output.
Where the factors are smaller than the weights, writing a whole gradient and adding it to the others
takes longer than the product does.

So one autograd node, `_WeightGradients`, takes the weights and gives out *tickets*. A step takes a
ticket as a further input, and its backward pass returns its factors as the ticket's gradient. The
node joins those along the batch, and takes one product. Autograd itself carries the factors, so
partial, repeated and failed backward passes leave nothing behind.
"""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

Shape = tuple[int, ...]

# Deferring saves a step about a nanosecond for each weight. In those units, it costs this much for
# each value of the factors, which it copies and transforms again, and for its way through Python.
_COST_PER_FACTOR, _COST_PER_STEP = 5, 100_000
# One product takes factors of about twice the weights' size, from at most this many steps.
_MOST_STEPS = 32


class Deferral(NamedTuple):
    """How an op defers the gradients of its weights, which must be in float32 on the CPU.

    Attributes:
        describe: ``(operands, options)`` gives the weights' positions among the operands, and the
            shape of each factor, with the batch first. No positions mean that nothing is deferred.
        backward: Like the op's own, where those gradients are not wanted. It returns the factors.
        multiply: ``(options, factors, gradients)`` fills a gradient for each of the weights.
        expects_reuse: If not, the first call with some weights finds its own gradients.
    """

    describe: Callable[[Any, Any], tuple[tuple[int, ...], tuple[Shape, ...]]]
    backward: Callable[..., Sequence[Tensor]]
    multiply: Callable[[Any, Sequence[Tensor], Sequence[Tensor]], None]
    expects_reuse: bool


class _Product(NamedTuple):
    deferral: Deferral
    options: Any
    factor_shapes: tuple[Shape, ...]
    has_run: threading.Event


class _WeightGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, product: _Product, steps: int, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.product, ctx.weight_shapes = product, [weight.shape for weight in weights]
        ctx.set_materialize_grads(False)
        size = sum(map(math.prod, product.factor_shapes))
        return weights[0].new_zeros(()).expand(steps, size).unbind()

    @staticmethod
    def backward(ctx: Any, *of_tickets: Tensor | None) -> tuple[Tensor | None, ...]:
        steps = [factors for factors in of_tickets if factors is not None]
        if not steps:  # They gave the weights' gradients themselves, as for a second derivative.
            return (None,) * (2 + len(ctx.weight_shapes))
        deferral, options, shapes, has_run = ctx.product
        has_run.set()
        columns = torch.stack(steps).split(list(map(math.prod, shapes)), 1)
        factors = [
            each.reshape(-1, *shape[1:]) for each, shape in zip(columns, shapes, strict=True)
        ]
        gradients = [steps[0].new_empty(shape) for shape in ctx.weight_shapes]
        deferral.multiply(options, factors, gradients)
        return (None, None, *gradients)


class _Thread(threading.local):
    def __init__(self) -> None:
        # For each kind of call: its unused tickets, and whether their node has run.
        self.tickets: dict[object, tuple[list[Tensor], threading.Event]] | None = None


_thread = _Thread()


@contextlib.contextmanager
def deferring() -> Iterator[None]:
    """A scope whose calls may share one product. It belongs to its thread, and may be nested."""
    outer = _thread.tickets
    _thread.tickets = {} if outer is None else outer
    try:
        yield
    finally:
        _thread.tickets = outer


def take_ticket(
    deferral: Deferral | None, operands: Any, options: Any
) -> tuple[Tensor | None, tuple[int, ...]]:
    """A ticket, and the positions of the operands whose gradients it stands for, if any."""
    issued = _thread.tickets
    if issued is None or deferral is None or options.backend != "cpu":
        return None, ()
    positions, shapes = deferral.describe(operands, options)
    weights = [operands[position] for position in positions]
    factor_floats, weight_floats = sum(map(math.prod, shapes)), sum(map(torch.numel, weights))
    if not factor_floats or _COST_PER_FACTOR * factor_floats + _COST_PER_STEP > weight_floats:
        return None, ()
    # Other tensors may be made anew for each call, and their nodes would pile up in the scope.
    if not all(type(weight) is Parameter and weight.requires_grad for weight in weights):
        return None, ()

    key = options, shapes, *((id(weight), weight.data_ptr(), weight.shape) for weight in weights)
    if key not in issued:
        issued[key] = [], threading.Event()
        if not deferral.expects_reuse:
            return None, ()
    tickets, has_run = issued[key]
    # Autograd runs older nodes last. One from an earlier pass would run after FSDP's hooks.
    if not tickets or has_run.is_set():
        product = _Product(deferral, options, shapes, threading.Event())
        steps = min(2 * weight_floats // factor_floats + 1, _MOST_STEPS)
        tickets = list(_WeightGradients.apply(product, steps, *weights))
        issued[key] = tickets, product.has_run
    return tickets.pop(), positions


def join(factors: Sequence[Tensor]) -> Tensor:
    """A ticket's gradient. It is a copy, since a model may overwrite an input after its step."""
    return torch.cat([factor.reshape(-1) for factor in factors])
