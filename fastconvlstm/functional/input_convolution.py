"""Input convolutions that are strided, dilated or not "same": torch runs them ahead of the op."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fastconvlstm.functional.sequences import join
from fastconvlstm.ops.arguments import check_choice, check_tensor, per_axis
from fastconvlstm.ops.rnn import op
from fastconvlstm.ops.rnn.checks import check_input, check_margin, check_names, check_weight_hh
from fastconvlstm.ops.rnn.convolution import Margins, convolve, same_margins
from fastconvlstm.ops.rnn.problem import Operands, Options, Results
from fastconvlstm.ops.rnn.recompute import SPAN, span_call, span_slices

# Steps run at once in inference, where memory must not grow with T: few enough to bound it, and
# enough to spread the cost of preparing the weights.
INFERENCE_SPAN = 16

PerAxis = int | tuple[int, ...] | list[int]


class Geometry(NamedTuple):
    stride: tuple[int, ...]
    padding: str | tuple[int, ...]  # "same", or the padding on both sides of each axis.
    dilation: tuple[int, ...]


def resolve_geometry(stride: Any, padding: Any, dilation: Any, map_axes: int) -> Geometry | None:
    """Checks the three options. Gives None for the convolution that the op itself runs."""
    if isinstance(padding, str):
        if padding == "same" and type(stride) is type(dilation) is int and stride == dilation == 1:
            return None
        check_choice("padding", padding, ("same", "valid"))
        padding = (0,) * map_axes if padding == "valid" else padding
    else:
        padding = per_axis("padding", padding, map_axes, least=0)
    stride = per_axis("stride", stride, map_axes)
    dilation = per_axis("dilation", dilation, map_axes)
    if padding == "same" and stride == dilation == (1,) * map_axes:
        return None
    return Geometry(stride, padding, dilation)


def run_with_geometry(operands: Operands, options: Options, geometry: Geometry) -> Results:
    input, weight_ih, weight_hh = operands[:3]
    assert input is not None
    assert weight_ih is not None
    margins = _margins(input, weight_ih, weight_hh, geometry, options)
    is_dense = geometry.stride == geometry.dilation == (1,) * len(margins)
    if is_dense and margins == same_margins(weight_hh.shape[2:]):
        return op.conv_lstm(operands, options)

    # A loop over spans would fix a captured graph's number of steps.
    if torch.compiler.is_compiling():
        return _convolve_and_run(operands, options, geometry, margins)
    trains = op.needs_gradients(operands)
    length = _span_length(input, weight_hh, options, geometry) if trains else INFERENCE_SPAN
    if options.steps <= length:
        return _convolve_and_run(operands, options, geometry, margins)

    span_options = options._replace(cell_dtype=options.accumulator_dtype(), recompute=False)
    outputs: list[Any] = []
    state = None
    spans = span_slices(options.steps, length, False)
    parts = list(zip(spans, input.split(length), strict=True))  # One backward node, unlike slices.
    for span, frames in parts[::-1] if options.reverse else parts:
        part, part_options = span_call(operands._replace(input=None), span_options, span, state)
        call = (part._replace(input=frames), part_options, geometry, margins)
        if trains and options.recompute:
            results = checkpoint(
                _convolve_and_run, *call, use_reentrant=False, preserve_rng_state=False
            )
        else:
            results = _convolve_and_run(*call)
        outputs.append(results.output)
        state = results.h_n, results.c_n
    output = None
    if options.return_sequences:
        output = join(outputs[::-1] if options.reverse else outputs, 0, options.batch_major)
    return Results(output, results.h_n, results.c_n.to(options.cell_dtype))


def _span_length(input: Tensor, weight_hh: Tensor, options: Options, geometry: Geometry) -> int:
    """The steps to train at once. A convolved input is four times the output, so they are few."""
    if options.backend == "reference":  # It gains nothing, and torch.func forbids checkpoints.
        return options.steps
    if options.recompute:
        return SPAN
    positions = input.shape[1] * math.prod(input.shape[3:]) // math.prod(geometry.stride)
    # Each span pays for a call and for preparing the weights, so it is well above both in size.
    least_values = max(1 << 20, 4 * weight_hh.numel())
    return max(SPAN, least_values // max(positions * len(weight_hh), 1))


def _margins(
    input: Tensor, weight_ih: Tensor, weight_hh: Tensor, geometry: Geometry, options: Options
) -> Margins:
    """Checks the input convolution, and gives its padding."""
    check_names(options.activation, options.gate_activation, options.padding_mode)
    check_weight_hh(weight_hh)
    check_tensor("input", input, weight_hh.device)
    check_tensor("weight_ih", weight_ih, weight_hh.device)
    check_input(input, weight_ih, weight_hh)
    margins = []
    for axis, (size, kernel) in enumerate(zip(input.shape[3:], weight_ih.shape[2:], strict=True)):
        stride, reach = geometry.stride[axis], (kernel - 1) * geometry.dilation[axis] + 1
        if isinstance(geometry.padding, str):
            # As in Keras: just enough for ceil(size / stride) positions, with more at the end.
            total = max(reach - 1 - (size - 1) % stride, 0)
        else:
            total = 2 * geometry.padding[axis]
        before = total // 2
        check_margin(options.padding_mode, size, total - before)
        if size + total < reach:
            raise ValueError(
                f"input: expected a map of at least {reach - total} on axis {axis} for this kernel "
                f"size, padding and dilation, got {tuple(input.shape[3:])}"
            )
        margins.append((before, total - before))
    return margins


def _convolve_and_run(
    operands: Operands, options: Options, geometry: Geometry, margins: Margins
) -> Results:
    convolution = functools.partial(_convolve_sequence, options, geometry, margins)
    origin = op.Origin(convolution, (operands.input, operands.weight_ih, operands.mask))
    convolved = origin.make(*origin.tensors)
    return op.conv_lstm(operands._replace(input=convolved, weight_ih=None), options, origin)


def _convolve_sequence(
    options: Options,
    geometry: Geometry,
    margins: Margins,
    input: Tensor,
    weight_ih: Tensor,
    mask: Tensor | None,
) -> Tensor:
    if mask is not None:
        input = torch.where(mask.reshape(*mask.shape, *(1,) * (input.dim() - 2)), input, 0)
    if options.batch_major:
        input = input.transpose(0, 1)
    convolved = convolve(
        input.flatten(0, 1).to(options.dtype),
        weight_ih.to(options.dtype),
        margins,
        options.padding_mode,
        geometry.stride,
        geometry.dilation,
    )
    convolved = convolved.unflatten(0, input.shape[:2])
    return convolved.transpose(0, 1) if options.batch_major else convolved
