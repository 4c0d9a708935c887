"""Registers the convolution, and chooses between its kernels and torch's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Parameter

from fastconvlstm.ops.arguments import per_axis
from fastconvlstm.ops.backends import forced_backend
from fastconvlstm.ops.conv import passes
from fastconvlstm.ops.conv.checks import check_call
from fastconvlstm.ops.conv.problem import Gradients, Operands, Options, Results
from fastconvlstm.ops.conv.reference import Margins, convolve, same_margins
from fastconvlstm.ops.deferral import Deferral
from fastconvlstm.ops.definition import Definition
from fastconvlstm.ops.direct import may_skip_dispatcher, needs_gradients
from fastconvlstm.ops.registration import Op
from fastconvlstm.ops.routes import Route, is_explaining, record
from fastconvlstm.ops.torch_internals import active_transform, example_of, no_dispatch_modes
from fastconvlstm.ops.weight_cache import weight_slot

# Stride, padding, dilation and padding mode, as torch's modules hold them.
Geometry = tuple[Any, Any, Any, str]

_PLAIN_TYPES = (Tensor, Parameter)
_UNFIT = "the kernels do not take these arguments"
_WATCHED = "a tensor subclass or a mode expects torch's convolution"

# Checking a call and pricing it take longer than a small convolution does, so the outcome is kept.
_MOST_PLANS = 4096
_plans: dict[object, Options | str] = {}


def try_kernels(
    input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, groups: int, axes: int
) -> Tensor | None:
    """The convolution, or None if torch should compute it.

    Wrong arguments also give None, so that the caller gets torch's own error.
    """
    plan = "it has groups" if groups != 1 else _choose(input, weight, bias, geometry, axes)
    if isinstance(plan, str):
        if is_explaining():
            record(Route(f"conv{axes}d", "forward", "torch", "torch's convolution", None, plan))
        return None
    operands = _batched(input, weight, bias)
    if needs_gradients(operands):
        # Torch saves no bias, and only a padded copy of some inputs, so a model may change those.
        is_copied = plan.padding_mode == "circular" or plan.padding_before != plan.padding_after
        frames = operands.input.clone() if is_copied else operands.input
        operands = Operands(frames, weight, None if bias is None else bias.clone())
    run = CONV.run_directly if may_skip_dispatcher(operands) else CONV
    (output,) = run(operands, plan)
    return output if input.dim() == axes + 2 else output.squeeze(0)


def _choose(input: Any, weight: Any, bias: Any, geometry: Geometry, axes: int) -> Options | str:
    """The options for the kernels, or why torch should compute the call."""
    if type(input) not in _PLAIN_TYPES or type(weight) not in _PLAIN_TYPES:
        return _WATCHED
    if bias is not None and type(bias) not in _PLAIN_TYPES:
        return _WATCHED
    if not (input.is_cpu and weight.is_cpu):
        return "it is not on the CPU"
    if is_compiling():  # Sizes may be symbolic, so the op itself prices the call, in `_declines`.
        return _why_not_now() or _resolve(input, weight, bias, geometry, axes)
    trains = needs_gradients((input, weight, bias))
    try:
        signature = (
            (input.shape, input.stride(), input.dtype, weight.shape, weight.dtype),
            None if bias is None else (bias.shape, bias.dtype, bias.is_cpu),
            (geometry, axes, trains, torch.get_num_threads(), forced_backend()),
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
    if torch.is_autocast_enabled("cpu"):
        return "autocast is on"
    if torch.compiler.is_exporting():
        return "torch.export"  # The exported graph then runs anywhere, without this package.
    return active_transform()


def _batched(input: Tensor, weight: Tensor, bias: Tensor | None) -> Operands:
    return Operands(input if input.dim() == weight.dim() else input.unsqueeze(0), weight, bias)


def _plan(
    input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, axes: int, trains: bool
) -> Options | str:
    try:
        options = _resolve(input, weight, bias, geometry, axes)
        if isinstance(options, str):
            return options
        operands = _batched(input, weight, bias)
        check_call(operands, options)
    except (TypeError, ValueError):
        return _UNFIT
    return _why_no_gain(operands, options, trains) or options


def _resolve(
    input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, axes: int
) -> Options | str:
    if forced_backend() not in (None, "cpu"):
        return "another back end is forced"
    if any(each is not None and each.dtype != torch.float32 for each in (input, weight, bias)):
        return "it is not in float32"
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


def _why_no_gain(operands: Operands, options: Options, trains: bool) -> str | None:
    kernels = passes.load_kernels()
    if kernels is None:
        return "the C++ extension was not built"
    if options.is_forced or (operands.input.numel() and kernels.gains(operands, options, trains)):
        return None
    return "torch is as fast at this size"


def _declines(operands: Operands, options: Options) -> bool:
    """Chooses for a compiled graph by the sizes of its example, without tying it to those."""
    with no_dispatch_modes():
        examples = Operands._make(each if each is None else example_of(each) for each in operands)
        return _why_no_gain(examples, options, needs_gradients(operands)) is not None


def _reference(operands: Operands, options: Options) -> Results:
    input, weight, bias = operands
    margins = list(zip(options.padding_before, options.padding_after, strict=True))
    geometry = margins, options.padding_mode, options.stride, options.dilation
    return Results(convolve(input, weight, *geometry, bias))


CONV = Op(
    Definition(
        name="conv",
        operands=Operands,
        options=Options,
        results=Results,
        gradients=Gradients,
        check=check_call,
        reference=_reference,
        allocate_results=passes.allocate_results,
        allocate_gradients=passes.allocate_gradients,
        forward=passes.forward,
        backward=passes.backward,
        # Most convolutions run once in a forward pass, and keeping theirs would only cost memory.
        find_slot=lambda operands: weight_slot(operands.weight, expects_reuse=False),
        deferral=Deferral(
            lambda operands, options: ((1,), (operands[0].shape, options.output_shape(operands))),
            passes.backward_to_factors,
            passes.fill_weight_gradient,
            expects_reuse=False,
        ),
        route_name=lambda operands, options: options.op_name(),
        declines=_declines,
        reference_is_slow=False,
    )
)
