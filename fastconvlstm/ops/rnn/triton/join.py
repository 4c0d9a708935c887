# mypy: allow-untyped-defs, allow-incomplete-defs
"""One launch that joins [x, h] and their weights into NHWC factors, or splits their gradients."""

import functools
import itertools
from typing import NamedTuple

import triton
import triton.language as tl

from fastconvlstm.ops.gpu.launch import VECTOR, Kernel, round_up
from fastconvlstm.ops.rnn.triton.plans import Layer
from fastconvlstm.ops.rnn.triton.transpose import choose_tile, transpose_tile


class JoinPlan(NamedTuple):
    joins: bool  # Or else splits.
    to_tf32: bool
    channels: tuple[int, int]  # Of x and of h.
    widths: tuple[int, ...]  # The same, in whole vectors.
    tiles: tuple[tuple[int, int], ...]  # Of the four separate tensors.
    are_channels_last: tuple[bool, ...]
    taps: int
    warps: int = 4
    stages: int = 1


@Kernel
def join_factors(
    frames,  # Any of these four may be None.
    hidden,
    weight_ih,
    weight_hh,
    joined_maps,
    joined_weights,
    pixels: tl.int32,
    batch_stride: tl.int64,  # Of the frames, which are often a slice of a batch-first sequence.
    start_1: tl.int32,  # The first program of each later tensor.
    start_2: tl.int32,
    start_3: tl.int32,
    PLAN: tl.constexpr,
):
    program = tl.program_id(0)
    if program < start_1:
        _copy(program, frames, joined_maps, pixels, batch_stride, 0, PLAN)
    elif program < start_2:
        _copy(program - start_1, hidden, joined_maps, pixels, None, 1, PLAN)
    elif program < start_3:
        _copy(program - start_2, weight_ih, joined_weights, PLAN.taps, None, 2, PLAN)
    else:
        _copy(program - start_3, weight_hh, joined_weights, PLAN.taps, None, 3, PLAN)


@triton.jit
def _copy(program, separate, joined, pixels, stride, INDEX: tl.constexpr, PLAN: tl.constexpr):
    """Each sample, or each filter, counts as a step with a batch of one."""
    if separate is not None:
        channels: tl.constexpr = PLAN.channels[INDEX % 2]
        step_stride = tl.cast(pixels, tl.int64) * channels if stride is None else stride
        if PLAN.are_channels_last[INDEX]:
            strides = (step_stride, 0, 1, channels)
        else:
            strides = (step_stride, 0, pixels, 1)
        transpose_tile(
            program,
            separate,
            joined + INDEX % 2 * PLAN.widths[0],
            None,
            (1, channels, PLAN.widths[INDEX % 2], PLAN.widths[0] + PLAN.widths[1], pixels),
            strides,
            PLAN.tiles[INDEX][0],
            PLAN.tiles[INDEX][1],
            PLAN.joins,
            PLAN.to_tf32 and INDEX >= 2,
        )


@functools.lru_cache(maxsize=256)
def plan_join(
    layer: Layer, sizes: tuple[int, int, int], joins: bool, layouts: tuple[bool | None, ...]
) -> tuple[JoinPlan, list[int]]:
    """The plan, and the program at which each of the four tensors ends.

    `layouts` says of each whether it is channels-last, or is None for an absent one.
    """
    batch, in_channels, pixels = sizes
    channels = (in_channels, layer.hidden_channels)
    widths = tuple(round_up(each, VECTOR) for each in channels)
    shapes = ((batch, pixels), (len(layer.gate_order) * layer.hidden_channels, layer.taps))
    tiles, programs = [], []
    for ((count, size), width), layout in zip(
        itertools.product(shapes, widths), layouts, strict=True
    ):
        tile, tiles_each = choose_tile(size, width)
        tiles.append(tile)
        programs.append(0 if layout is None else count * tiles_each)
    to_tf32, are_last = joins and layer.precision == "tf32", tuple(map(bool, layouts))
    plan = JoinPlan(joins, to_tf32, channels, widths, tuple(tiles), are_last, layer.taps)
    return plan, list(itertools.accumulate(programs))
