"""Registers the convolution, and chooses between its kernels and torch's."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Parameter

from fastconvlstm.ops import backends
from fastconvlstm.ops.arguments import per_axis
from fastconvlstm.ops.conv import passes
from fastconvlstm.ops.conv.checks import check_call
from fastconvlstm.ops.conv.problem import Gradients, Operands, Options, Results
from fastconvlstm.ops.conv.reference import convolve, same_margins
from fastconvlstm.ops.definition import Definition
from fastconvlstm.ops.direct import may_skip_dispatcher, needs_gradients
from fastconvlstm.ops.registration import Op
from fastconvlstm.ops.routes import Route, is_explaining, record
from fastconvlstm.ops.torch_internals import active_transform, example_size, no_dispatch_modes
from fastconvlstm.ops.weight_cache import weight_slot

_UNFIT = "the kernels do not take these arguments"
_WATCHED = "a tensor subclass or a mode expects torch's convolution"

# Stride, padding, dilation and padding mode, as torch's modules hold them.
Geometry = tuple[Any, Any, Any, str]


def forced_backend() -> str | None:
    return backends._forced.name


def try_kernels(
    input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, groups: int, axes: int
) -> Tensor | None:
    """The convolution, or None if torch should compute it.

    Wrong arguments also give None, so that the caller gets torch's own error.
    """
    outcome = _why_torch(input, weight, bias, groups, axes)
    if outcome is None:
        is_batched = input.dim() == axes + 2
        operands = Operands(input if is_batched else input.unsqueeze(0), weight, bias)
        output = _run(operands, geometry)
        if not isinstance(output, str):
            return output if is_batched else output.squeeze(0)
        outcome = output
    if is_explaining():
        record(Route(f"conv{axes}d", "forward", "torch", "torch's convolution", None, outcome))
    return None


def _why_torch(input: Any, weight: Any, bias: Any, groups: int, axes: int) -> str | None:
    """The reasons that do not depend on sizes, the cheapest first."""
    if groups != 1:
        return "it has groups"
    for tensor in (input, weight) if bias is None else (input, weight, bias):
        if type(tensor) is not Tensor and type(tensor) is not Parameter:
            return _WATCHED
        if not tensor.is_cpu:
            return "it is not on the CPU"
        if tensor.dtype != torch.float32:
            return "it is not in float32"
    if torch.is_autocast_enabled("cpu"):
        return "autocast is on"
    if weight.dim() != axes + 2 or not axes + 1 <= input.dim() <= axes + 2:
        return _UNFIT
    if input.layout != torch.strided or input.is_nested:
        return _UNFIT
    if forced_backend() not in (None, "cpu"):
        return "another back end is forced"
    # An exported graph then runs anywhere, without this package.
    return "torch.export" if torch.compiler.is_exporting() else active_transform()


def _run(operands: Operands, geometry: Geometry) -> Tensor | str:
    """The output, or why torch should compute it."""
    input, weight, bias = operands
    is_forced, trains = forced_backend() == "cpu", needs_gradients(operands)
    if is_compiling():  # Sizes may be symbolic here, so the op itself chooses. See `_declines`.
        return CONV(operands, _resolve(weight.shape[2:], geometry, is_forced)).output
    call = (input.shape, weight.shape, None if bias is None else bias.shape, geometry)
    conditions = passes.is_channels_last(input), trains, torch.get_num_threads(), is_forced
    try:
        options = _plan(*call, *conditions)
    except (TypeError, ValueError):
        return _UNFIT
    if isinstance(options, str):
        return options
    if not may_skip_dispatcher(operands):
        # The op serves or refuses a tensor without memory of its own, on which torch may crash.
        return CONV(operands, options).output if may_skip_dispatcher(()) else _WATCHED
    if trains and (
        options.padding_mode == "circular" or options.padding_before != options.padding_after
    ):  # Torch saves only a padded copy of these, so a model may change the input later.
        operands = Operands(input.clone(), weight, bias)
    return CONV.run_directly(operands, options).output


def resolve_margins(kernel_size: Sequence[int], geometry: Geometry) -> Any:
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


def _resolve(kernel_size: Sequence[int], geometry: Geometry, is_forced: bool) -> Options:
    stride, _, dilation, padding_mode = geometry
    axes, margins = len(kernel_size), resolve_margins(kernel_size, geometry)
    return Options(
        "cpu",
        _per_axis("stride", stride, axes),
        _per_axis("dilation", dilation, axes),
        tuple(before for before, _ in margins),
        tuple(after for _, after in margins),
        padding_mode,
        is_forced,
    )


# Checking a call and pricing it take longer than a small convolution does.
@functools.lru_cache(maxsize=4096)
def _plan(
    input_shape: Sequence[int],
    weight_shape: Sequence[int],
    bias_shape: Sequence[int] | None,
    geometry: Geometry,
    channels_last: bool,
    trains: bool,
    threads: int,
    is_forced: bool,
) -> Options | str:
    options = _resolve(weight_shape[2:], geometry, is_forced)
    operands = _on_meta(input_shape, weight_shape, bias_shape, channels_last)
    check_call(operands, options)
    return _why_no_gain(operands, options, trains) or options


def _on_meta(input_shape: Any, weight_shape: Any, bias_shape: Any, channels_last: bool) -> Operands:
    weight = torch.empty(weight_shape, dtype=torch.float32, device="meta")
    bias = None if bias_shape is None else weight.new_empty(bias_shape)
    return Operands(passes.new_map(weight, input_shape, channels_last), weight, bias)


def _why_no_gain(operands: Operands, options: Options, trains: bool) -> str | None:
    kernels = passes.load_kernels()
    if kernels is None:
        return "the C++ extension was not built"
    if options.is_forced or (operands.input.numel() and kernels.gains(operands, options, trains)):
        return None
    return "torch is as fast at this size"


def _declines(operands: Operands, options: Options) -> bool:
    """Chooses for a compiled graph by the sizes of its example, without tying it to those."""
    shapes = [None if each is None else tuple(map(example_size, each.shape)) for each in operands]
    channels_last = passes.is_channels_last(operands.input)
    with no_dispatch_modes():
        on_meta = _on_meta(shapes[0], shapes[1], shapes[2], channels_last)
        return _why_no_gain(on_meta, options, needs_gradients(operands)) is not None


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
        route_name=lambda operands, options: options.op_name(),
        declines=_declines,
        reference_is_slow=False,
    )
)
