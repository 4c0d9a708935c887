"""Finds a weight's gradient once for many steps of a loop, instead of once for each.

That gradient is a product of two *factors*: a convolution's input and the gradient of its output.
Where the factors are smaller than the weights, writing a whole gradient and adding it to the others
takes longer than the product does.

So one autograd node, `_WeightGradients`, takes the weights and gives out *tickets*. A step takes a
ticket as a further input, and its backward pass returns its factors as the ticket's gradient. The
node joins those along the batch, and takes one product. Autograd itself carries the factors, so
partial, repeated and failed backward passes leave nothing behind. The weights' values play no part,
so nothing can go stale, and no scope is needed.
"""

import math
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from fastconvlstm.ops.torch_internals import run_when_ready

Shape = tuple[int, ...]

# Deferring saves a step about a nanosecond for each weight. In those units, it costs this much for
# each value of the factors, which it copies and transforms again, and for its way through Python.
_COST_PER_FACTOR, _COST_PER_STEP = 5, 100_000
# One product takes factors of about twice the weights' size, from at most this many steps.
_MOST_STEPS = 32


class Deferral(NamedTuple):
    """How an op defers the gradients of its weights, which must be in float32 on the CPU.

    Attributes:
        positions: ``(operands, options)`` gives those of the weights among the operands, or none.
        factor_shapes: ``(operands, options)`` gives each factor's, with the batch first.
        backward: Like the op's own, where those gradients are not wanted. It returns the factors.
        multiply: ``(options, factors, gradients)`` fills a gradient for each of the weights.
        expects_loop: If not, a first call gets no ticket, as its weights are seldom used again.
    """

    positions: Callable[[Any, Any], tuple[int, ...]]
    factor_shapes: Callable[[Any, Any], tuple[Shape, ...]]
    backward: Callable[..., Sequence[Tensor]]
    multiply: Callable[[Any, Sequence[Tensor], Sequence[Tensor]], None]
    expects_loop: bool


@dataclass
class Loop:
    """Alike calls with the same weights. Only their autograd nodes keep it alive."""

    positions: tuple[int, ...]
    tickets: list[Tensor] = field(default_factory=list)  # Those not yet taken.
    taken: int = 0
    has_ended: bool = False

    def start_backward(self) -> tuple[int, ...]:
        """Gives the positions whose gradients a step of it should leave to the shared product."""
        self.has_ended = True
        return self.positions if self.taken > 1 else ()

    def is_open(self) -> bool:
        """Compiled autograd never calls `start_backward`, and refuses a node that it has freed."""
        return not self.has_ended and not (self.tickets and _is_freed(self.tickets[0].grad_fn))


def _is_freed(node: Any) -> bool:
    try:
        _ = node.saved_tensors
    except RuntimeError:
        return True
    return False


class _WeightGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, steps: int, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.multiply, ctx.options, ctx.factor_shapes = call
        ctx.weight_shapes = [weight.shape for weight in weights]
        ctx.set_materialize_grads(False)
        return weights[0].new_zeros(()).expand(steps, _count_floats(ctx.factor_shapes)).unbind()

    @staticmethod
    def backward(ctx: Any, *of_tickets: Tensor | None) -> tuple[Tensor | None, ...]:
        steps = [factors for factors in of_tickets if factors is not None]
        if torch.compiler.is_compiling() and not steps:  # Compiled autograd cannot add None.
            zeros = (torch.zeros(shape, dtype=torch.float32) for shape in ctx.weight_shapes)
            return (None, None, *zeros)
        if not steps:  # They gave the weights' gradients themselves, as for a second derivative.
            return (None,) * (2 + len(ctx.weight_shapes))
        sizes = list(map(math.prod, ctx.factor_shapes))
        by_factor = zip(*(factors.split_with_sizes(sizes) for factors in steps), strict=True)
        factors = [
            torch.cat(parts).view(-1, *shape[1:])
            for parts, shape in zip(by_factor, ctx.factor_shapes, strict=True)
        ]
        gradients = [steps[0].new_empty(shape) for shape in ctx.weight_shapes]
        ctx.multiply(ctx.options, factors, gradients)
        return (None, None, *gradients)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.loops: weakref.WeakValueDictionary[object, Loop] = weakref.WeakValueDictionary()


_thread = _Thread()


def enter_loop(
    deferral: Deferral | None, operands: Any, options: Any
) -> tuple[Loop | None, Tensor | None]:
    """The loop that a call's node must keep, if it may be a step of one, and its ticket."""
    if deferral is None or options.backend != "cpu":
        return None, None
    positions, weight_floats = deferral.positions(operands, options), 0
    for position in positions:
        weight = operands[position]
        # Any other tensor may be made anew for each call, and so would share with none.
        if type(weight) is not Parameter or not (weight.requires_grad and weight.is_leaf):
            return None, None
        weight_floats += weight.numel()
    if weight_floats <= _COST_PER_STEP:
        return None, None
    shapes = deferral.factor_shapes(operands, options)
    factor_floats = _count_floats(shapes)
    if not factor_floats or _COST_PER_FACTOR * factor_floats + _COST_PER_STEP > weight_floats:
        return None, None

    weights = [operands[position] for position in positions]
    key = options, shapes, *((_accumulator(weight), weight.shape) for weight in weights)
    loop = _thread.loops.get(key)
    if loop is None or not loop.is_open():
        loop = _thread.loops[key] = Loop(positions)
        if not deferral.expects_loop:
            return loop, None
    if not loop.tickets:
        steps = min(2 * weight_floats // factor_floats + 2, _MOST_STEPS)
        tickets = _WeightGradients.apply((deferral.multiply, options, shapes), steps, *weights)
        run_when_ready(tickets[0].grad_fn)  # FSDP's hooks expect the gradients after the last step.
        loop = _thread.loops[key] = Loop(positions, list(tickets))
    loop.taken += 1
    return loop, loop.tickets.pop()


def _accumulator(weight: Tensor) -> object:
    """The node that takes a leaf's gradient. A cast or a swap gives a Parameter a new one."""
    node: Any = weight.mT.grad_fn  # A quarter of the time of `get_gradient_edge`.
    return node.next_functions[0][0]


def _count_floats(shapes: Sequence[Shape]) -> int:
    return sum(map(math.prod, shapes))


def join(factors: Sequence[Tensor]) -> Tensor:
    """A ticket's gradient. It is a copy, since a model may overwrite an input after its step."""
    return torch.cat([factor.reshape(-1) for factor in factors])
