"""Chooses between the kernels and torch's convolution."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, get_num_threads, is_autocast_enabled, is_grad_enabled
from torch.compiler import is_compiling
from torch.nn import Parameter

from fastconvlstm.ops.arguments import check_choice, per_axis
from fastconvlstm.ops.backends import forced_backend
from fastconvlstm.ops.conv.checks import check_call
from fastconvlstm.ops.conv.op import CONV, NO_GAIN, why_no_gain
from fastconvlstm.ops.conv.problem import Operands, Options
from fastconvlstm.ops.conv.reference import (
    PADDING_MODES,
    Margins,
    convolve,
    crashes_torch,
    same_margins,
)
from fastconvlstm.ops.direct import may_skip_dispatcher, needs_gradients
from fastconvlstm.ops.routes import Route, is_explaining, listeners, record
from fastconvlstm.ops.torch_internals import active_transform, is_exporting

# Stride, padding, dilation and padding mode, as torch's modules hold them.
Geometry = tuple[Any, Any, Any, str]

_PLAIN_TYPES = (Tensor, Parameter)
_UNFIT = "the kernels do not take these arguments"
_WATCHED = "a tensor subclass or a mode expects torch's convolution"
_GROUPED, _ELSEWHERE = "it has groups", "it is not on the CPU"
_AUTOCAST, _NOT_FLOAT32 = "autocast is on", "it is not in float32"
# These hold for all of a module's calls that have one `call_kind`.
LASTING_REASONS = (NO_GAIN, _GROUPED, _ELSEWHERE, _AUTOCAST, _NOT_FLOAT32)

# Checking a call and pricing it take longer than a small convolution does, so the outcome is kept.
_MOST_PLANS = 4096
_plans: dict[object, Options | str] = {}


def call_kind(input: Tensor, weight: Tensor) -> object:
    """All that the choice depends on for one module, or None if the call needs a closer look.

    It is all that a call left to torch pays for, so it reads as little as it can.
    """
    if type(input) is not Tensor or is_compiling() or listeners or forced_backend():
        return None
    if not input.is_cpu:
        return _ELSEWHERE
    try:
        trains = is_grad_enabled() and (input.requires_grad or weight.requires_grad)
        layout = input.shape, input.is_contiguous(), input.dtype
    except (AttributeError, RuntimeError):  # A nested tensor has no shape.
        return None
    return layout, weight.shape, trains, is_autocast_enabled("cpu"), get_num_threads()


def try_kernels(
    input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, groups: int, axes: int
) -> Tensor | str:
    """The convolution, or why torch should compute it.

    Wrong arguments also give a reason, so that the caller gets torch's own error.
    """
    plan = _GROUPED if groups != 1 else _choose(input, weight, bias, geometry, axes)
    if isinstance(plan, str):
        if is_explaining():
            record(Route(f"conv{axes}d", "forward", "torch", "torch's convolution", None, plan))
        if axes != 2 or not crashes_torch(input, weight, geometry[0]):
            return plan
        try:
            stride = _per_axis("stride", geometry[0], axes)
            margins = resolve_margins((1, 1), geometry)
            check_choice("padding_mode", geometry[3], PADDING_MODES)
        except (TypeError, ValueError):
            return plan
        return convolve(input, weight, margins, geometry[3], stride, geometry[2], bias, groups)
    operands = _batched(input, weight, bias)
    if needs_gradients(operands):
        # Torch saves no bias, and only a padded copy of some inputs, so a model may change those.
        is_copied = plan.padding_mode == "circular" or plan.padding_before != plan.padding_after
        frames = operands.input.clone() if is_copied else operands.input
        operands = Operands(frames, weight, None if bias is None else bias.clone())
    run = CONV.run_directly if may_skip_dispatcher(operands) else CONV
    output: Tensor = run(operands, plan).output
    return output if input.dim() == axes + 2 else output.squeeze(0)


def _choose(input: Any, weight: Any, bias: Any, geometry: Geometry, axes: int) -> Options | str:
    """The options for the kernels, or why torch should compute the call."""
    if type(input) not in _PLAIN_TYPES or type(weight) not in _PLAIN_TYPES:
        return _WATCHED
    if bias is not None and type(bias) not in _PLAIN_TYPES:
        return _WATCHED
    if not (input.is_cpu and weight.is_cpu):
        return _ELSEWHERE
    if is_compiling():  # Sizes may be symbolic, so the op itself prices the call, in `_declines`.
        return _why_not_now() or resolve_options(input, weight, bias, geometry, axes)
    trains = needs_gradients((input, weight, bias))
    try:
        signature = (
            (input.shape, input.stride(), input.dtype, weight.shape, weight.dtype),
            None if bias is None else (bias.shape, bias.dtype, bias.is_cpu),
            (geometry, axes, trains, get_num_threads(), forced_backend()),
        )
        plan = _plans.get(signature)
    except (RuntimeError, TypeError):  # A nested tensor has no shape, and a list has no hash.
        return _UNFIT
    if isinstance(plan, str):
        return plan
    if (reason := _why_not_now()) or not may_skip_dispatcher(()):
        return reason or _WATCHED
    if plan is None:
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        plan = _plans[signature] = _plan(input, weight, bias, geometry, axes, trains)
    return plan


def _why_not_now() -> str | None:
    if is_autocast_enabled("cpu"):
        return _AUTOCAST
    if is_exporting():
        return "torch.export"  # The exported graph then runs anywhere, without this package.
    return active_transform()


def _batched(input: Tensor, weight: Tensor, bias: Tensor | None) -> Operands:
    return Operands(input if input.dim() == weight.dim() else input.unsqueeze(0), weight, bias)


def _plan(
    input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, axes: int, trains: bool
) -> Options | str:
    try:
        options = resolve_options(input, weight, bias, geometry, axes)
        if isinstance(options, str):
            return options
        operands = _batched(input, weight, bias)
        check_call(operands, options)
    except (TypeError, ValueError):
        return _UNFIT
    return why_no_gain(operands, options, trains) or options


def resolve_options(
    input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, axes: int
) -> Options | str:
    if forced_backend() not in (None, "cpu"):
        return "another back end is forced"
    if any(each is not None and each.dtype != torch.float32 for each in (input, weight, bias)):
        return _NOT_FLOAT32
    if weight.dim() != axes + 2 or weight.numel() == 0 or input.layout != torch.strided:
        return _UNFIT
    stride, _, dilation, padding_mode = geometry
    margins = resolve_margins(weight.shape[2:], geometry)
    return Options(
        "cpu",
        _per_axis("stride", stride, axes),
        _per_axis("dilation", dilation, axes),
        tuple(before for before, _ in margins),
        tuple(after for _, after in margins),
        padding_mode,
        is_forced=forced_backend() == "cpu",
    )


def resolve_margins(kernel_size: Sequence[int], geometry: Geometry) -> Margins:
    stride, padding, dilation, _ = geometry
    axes = len(kernel_size)
    if not isinstance(padding, str) or padding == "valid":
        sizes = _per_axis("padding", 0 if isinstance(padding, str) else padding, axes, least=0)
        return [(size, size) for size in sizes]
    if padding != "same" or _per_axis("stride", stride, axes) != (1,) * axes:
        raise ValueError(
            f"padding: expected sizes, 'valid', or 'same' with a stride of 1, got {padding!r} "
            f"with a stride of {stride}"
        )
    return same_margins(kernel_size, _per_axis("dilation", dilation, axes))


def _per_axis(name: str, value: Any, axes: int, least: int = 1) -> tuple[int, ...]:
    """Torch also takes a sequence of one int for all the axes."""
    is_single = isinstance(value, (tuple, list)) and len(value) == 1
    return per_axis(name, value[0] if is_single else value, axes, least)
