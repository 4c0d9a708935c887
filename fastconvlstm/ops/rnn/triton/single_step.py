# mypy: allow-untyped-defs, allow-incomplete-defs
"""A cell's call, in few launches.

One small step takes less time on the card than its launches take in Python, and has no later steps
to repay packing its states. So the kernels read and write those in the caller's layout.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastconvlstm.ops.rnn.channels_last import plain_geometry
from fastconvlstm.ops.rnn.problem import (
    Gradients,
    Operands,
    Options,
    ResultGradients,
    Results,
    Saved,
)
from fastconvlstm.ops.rnn.triton import plans
from fastconvlstm.ops.rnn.triton.launch import VECTOR, VECTOR_BYTES, Kernel
from fastconvlstm.ops.rnn.triton.plans import Layer
from fastconvlstm.ops.rnn.triton.routes import StepKernels
from fastconvlstm.ops.rnn.triton.steps import backward_step, forward_step
from fastconvlstm.ops.rnn.triton.transpose import choose_tile, transpose_tile


class _PackingPlan(NamedTuple):
    channels: tuple[int, ...]  # Of the frames, weight_ih, the hidden state and weight_hh.
    widths: tuple[int, ...]  # The same, packed.
    tile_pixels: tuple[int, ...]
    tile_channels: tuple[int, ...]
    taps: int
    warps: int = 4
    stages: int = 1


@Kernel
def pack_factors(
    frames,
    weight_ih,
    hidden,
    weight_hh,
    packed_frames,
    packed_weight_ih,
    packed_hidden,
    packed_weight_hh,
    pixels: tl.int32,
    batch_stride: tl.int64,  # Of the frames, which are often a slice of a batch-first sequence.
    start_1: tl.int32,  # The first program of each later tensor.
    start_2: tl.int32,
    start_3: tl.int32,
    PLAN: tl.constexpr,
):
    program = tl.program_id(0)
    if program < start_1:
        _pack(program, frames, packed_frames, pixels, batch_stride, 0, PLAN)
    elif program < start_2:
        _pack(program - start_1, weight_ih, packed_weight_ih, PLAN.taps, None, 1, PLAN)
    elif program < start_3:
        _pack(program - start_2, hidden, packed_hidden, pixels, None, 2, PLAN)
    else:
        _pack(program - start_3, weight_hh, packed_weight_hh, PLAN.taps, None, 3, PLAN)


@triton.jit
def _pack(program, planar, packed, pixels, stride, INDEX: tl.constexpr, PLAN: tl.constexpr):
    """Each sample, or each filter, is a step with a batch of one."""
    step_stride = tl.cast(pixels, tl.int64) * PLAN.channels[INDEX] if stride is None else stride
    transpose_tile(
        program,
        planar,
        packed,
        None,
        (1, PLAN.channels[INDEX], PLAN.widths[INDEX], pixels),
        (step_stride, 0, pixels),
        PLAN.tile_pixels[INDEX],
        PLAN.tile_channels[INDEX],
        True,
    )


@functools.lru_cache(maxsize=256)
def _arrange_packing(
    layer: Layer, batch: int, in_channels: int
) -> tuple[_PackingPlan, list[int], list[int]]:
    """The plan, the packed tensors' sizes, and the program at which each tensor ends."""
    hidden_channels = layer.hidden_channels
    channels = (in_channels, in_channels, hidden_channels, hidden_channels)
    widths = (layer.in_channels, layer.in_channels, hidden_channels, hidden_channels)
    tiles, sizes, ends = [], [], [0]
    shapes = ((batch, layer.pixels), (4 * hidden_channels, layer.taps)) * 2
    for (count, pixels), width in zip(shapes, widths, strict=True):
        tile, tiles_each = choose_tile(pixels, width)
        tiles.append(tile)
        sizes.append(count * pixels * width)
        ends.append(ends[-1] + count * tiles_each)
    tile_pixels, tile_channels = zip(*tiles, strict=True)
    return _PackingPlan(channels, widths, tile_pixels, tile_channels, layer.taps), sizes, ends[1:]


def serves(operands: Operands, options: Options) -> bool:
    input, weight_ih, weight_hh, bias, peephole, h_0, c_0, mask = operands
    if options.steps > 1 or options.return_sequences or options.recompute:
        return False
    if input is None or weight_ih is None or peephole is not None or mask is not None:
        return False
    if not (input.is_contiguous() or input[0, 0].is_contiguous()):
        return False
    if bias is not None and bias.data_ptr() % VECTOR_BYTES:
        return False
    return all(
        tensor is None or tensor.is_contiguous()
        for tensor in (weight_ih, weight_hh, bias, h_0, c_0)
    )


def serves_backward(layer: Layer) -> bool:
    return layer.padding_mode == "zeros" and layer.taps % 2 == 1


def _or_zeros(state: Tensor | None, like: Tensor) -> Tensor:
    return torch.zeros_like(like) if state is None else state


def forward(
    operands: Operands, kernels: StepKernels, results: Results, saved: Saved | None
) -> None:
    input, weight_ih, weight_hh, bias, _, h_0, c_0, _ = operands
    assert input is not None
    layer, (_, h_n, c_n) = kernels.layer, results
    packing, sizes, ends = _arrange_packing(layer, *input.shape[1:3])
    packed = input.new_empty(sum(sizes), dtype=layer.dtype).split_with_sizes(sizes)
    pack_factors.launch(
        ends[-1],
        (input, weight_ih, _or_zeros(h_0, h_n), weight_hh, *packed),
        (layer.pixels, input.stride(1), *ends[:-1]),
        packing,
        pack_factors.pointers[: 8 if layer.hidden_channels % VECTOR else 4],
    )
    frames, weight_ih, hidden, weight_hh = packed
    gates, cells, hiddens = saved or (None, None, None)
    step = (None, None, bias, None, None, hidden, _or_zeros(c_0, c_n), hiddens, cells, gates)
    kernels.launch(
        forward_step,
        plans.plan_single_step(layer, backward=False),
        (*step, frames, weight_ih, weight_hh, h_n, c_n),
        1,
        1 if h_0 is None else layer.taps * layer.hidden_channels,
    )


def backward(
    operands: Operands,
    kernels: StepKernels,
    saved: Saved,
    incoming: ResultGradients,
    gradients: Gradients,
) -> None:
    layer, shape = kernels.layer, kernels.state_shape
    cell, grad_h_n, grad_c_n = (
        saved.cells.new_zeros(shape) if state is None else state.contiguous()
        for state in (operands.c_0, incoming.h_n, incoming.c_n)
    )
    grad_gates = saved.gates.new_empty((shape[0], 4 * shape[1], *shape[2:]))
    read = (saved.gates, None, None, cell, None, None, None, grad_h_n, grad_c_n)
    tensors = (*read, grad_gates, None, gradients.c_0, None, None, None)
    kernels.launch(backward_step, plans.plan_single_step(layer, backward=True), tensors, 1)

    assert operands.input is not None
    assert operands.weight_ih is not None
    grad_frames = None if gradients.input is None else gradients.input[0]
    targets = (grad_frames, gradients.weight_ih, gradients.bias)
    _differentiate_convolution(grad_gates, operands.input[0], operands.weight_ih, targets)
    if operands.h_0 is not None:
        targets = (gradients.h_0, gradients.weight_hh, None)
        _differentiate_convolution(grad_gates, operands.h_0, operands.weight_hh, targets)
    elif gradients.weight_hh is not None:
        gradients.weight_hh.zero_()


def _differentiate_convolution(
    grad_sums: Tensor, maps: Tensor, weight: Tensor, targets: tuple[Tensor | None, ...]
) -> None:
    """Writes the wanted gradients of the maps, the weight and the bias."""
    wanted = [target is not None for target in targets]
    if not any(wanted):
        return
    factors = (maps.to(grad_sums.dtype), weight.to(grad_sums.dtype))
    geometry = plain_geometry([size // 2 for size in weight.shape[2:]])
    found = torch.ops.aten.convolution_backward.default(
        grad_sums, *factors, weight.shape[:1], *geometry, wanted
    )
    for target, gradient in zip(targets, found, strict=True):
        if target is not None:
            target.copy_(gradient)
