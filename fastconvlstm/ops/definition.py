"""What an op tells the registration layer about itself."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fastconvlstm.ops.deferral import Deferral
from fastconvlstm.ops.weight_cache import Slot


class Nothing(NamedTuple):
    """The `saved` or the `gradients` of an op that has none."""


@dataclass(frozen=True, kw_only=True)
class Definition:
    """An op's types and functions. The five types are named tuples, and give the op's schema.

    Attributes:
        name: The op is registered as ``torch.ops.fastconvlstm.<name>``.
        operands: The tensors that come in, each ``Tensor`` or ``Tensor | None``.
        options: The other arguments: a tuple of ints, or a str, bool, int, float or dtype, which
            may be optional. One is ``backend``, where ``"reference"`` selects `reference`.
        results: The tensors that go out. It also carries their gradients, with None for zero.
        saved: The contiguous tensors that a forward pass leaves for the backward pass.
        gradients: One field for each differentiable operand. Those operands come first.
        check: ``(operands, options)``. Raises unless they fit together. It reads no values.
        reference: ``(operands, options) -> results`` in plain torch.
        allocate_results: ``(operands, options) -> results``. Like the other two allocators, it
            also runs on fake and meta tensors, and its sizes must not depend on the machine.
        allocate_saved: ``(operands, options) -> saved``.
        allocate_gradients: ``(operands, options, wanted) -> gradients``, given a flag for each.
        forward: ``(operands, options, results, saved, slot)`` fills `results`, and `saved`
            unless it is None. Operands may have any strides and may be empty.
        backward: ``(operands, options, saved, incoming, gradients, slot)`` fills `gradients`.
        find_slot: ``(operands) -> slot``, for an op that packs weights. See `weight_slot`.
        deferral: For an op whose calls in a loop may share one product for the weights' gradients.
        forward_flops: ``(operands, options) -> int``, for ``FlopCounterMode``.
        backward_flops: ``(operands, options, wanted) -> int``.
        route_name: ``(operands, options) -> str``, if routes should not show `name`.
        why_reference: ``(operands, options) -> str | None``: why the caller chose the reference.
        declines: ``(operands, options) -> bool``: whether a captured graph should hold
            `reference` instead of the kernels. Sizes may be symbolic.
        reference_is_slow: Whether to warn when a call has to fall back on `reference`.
        tags: Such as ``torch.Tag.cudagraph_unsafe``.
        backward_tags: Further tags for the backward op alone.
    """

    name: str
    operands: Any
    options: Any
    results: Any
    saved: Any = Nothing
    gradients: Any = Nothing
    check: Callable[[Any, Any], None]
    reference: Callable[[Any, Any], Any]
    allocate_results: Callable[[Any, Any], Any]
    allocate_saved: Callable[[Any, Any], Any] = lambda operands, options: Nothing()
    allocate_gradients: Callable[[Any, Any, Sequence[bool]], Any] = lambda *_: Nothing()
    forward: Callable[[Any, Any, Any, Any, Slot | None], object]
    backward: Callable[[Any, Any, Any, Any, Any, Slot | None], object] = lambda *_: None
    find_slot: Callable[[Any], Slot | None] | None = None
    deferral: Deferral | None = None
    forward_flops: Callable[[Any, Any], int] | None = None
    backward_flops: Callable[[Any, Any, Sequence[bool]], int] | None = None
    route_name: Callable[[Any, Any], str] | None = None
    why_reference: Callable[[Any, Any], str | None] = lambda operands, options: None
    declines: Callable[[Any, Any], bool] = lambda operands, options: False
    reference_is_slow: bool = True
    tags: tuple[torch.Tag, ...] = ()
    backward_tags: tuple[torch.Tag, ...] = ()
