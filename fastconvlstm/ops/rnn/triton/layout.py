# mypy: allow-untyped-defs, allow-incomplete-defs
"""The stepwise passes' copies, each as one launch."""

import functools
import itertools
import math
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fastconvlstm.ops.gpu.launch import VECTOR, VECTOR_BYTES, Kernel, round_up
from fastconvlstm.ops.rnn.stepwise import Layout
from fastconvlstm.ops.rnn.triton.transpose import choose_tile, transpose_tile


class _Plan(NamedTuple):
    to_nhwc: bool
    to_tf32: bool
    is_channels_last: bool  # Whether the maps' channels are adjacent in memory, or their pixels.
    tile: tuple[int, int]
    # Sizes and strides come in these units, which shows the compiler where they are whole vectors.
    stride_unit: int
    channel_unit: int
    pixel_unit: int
    nhwc_unit: int
    warps: int = 4
    stages: int = 1


@Kernel
def copy_maps(
    maps,
    nhwc,
    mask,
    batch: tl.int32,
    channels: tl.int32,
    width: tl.int32,
    pitch: tl.int32,
    pixels: tl.int32,
    step_stride: tl.int64,
    batch_stride: tl.int64,
    outer_stride: tl.int64,  # Of the pixels or the channels, whichever are not adjacent.
    PLAN: tl.constexpr,
):
    width, pitch = width * PLAN.nhwc_unit, pitch * PLAN.nhwc_unit
    sizes = (batch, channels * PLAN.channel_unit, width, pitch, pixels * PLAN.pixel_unit)
    unit = tl.cast(PLAN.stride_unit, tl.int64)
    if PLAN.is_channels_last:
        strides = (step_stride * unit, batch_stride * unit, 1, outer_stride * unit)
    else:
        strides = (step_stride * unit, batch_stride * unit, outer_stride * unit, 1)
    transpose_tile(
        tl.program_id(0),
        maps,
        nhwc,
        mask,
        sizes,
        strides,
        PLAN.tile[0],
        PLAN.tile[1],
        PLAN.to_nhwc,
        PLAN.to_tf32,
    )


def _find_pixel_stride(map_size: tuple[int, ...], strides: tuple[int, ...]) -> int | None:
    """None if the map's pixels are not evenly spaced in their order, and 0 if there is only one."""
    axes = [(size, stride) for size, stride in zip(map_size, strides, strict=True) if size > 1]
    if any(outer[1] != inner[0] * inner[1] for outer, inner in itertools.pairwise(axes)):
        return None
    return axes[-1][1] if axes else 0


@functools.lru_cache(maxsize=1024)
def _arrange(
    shape: torch.Size,
    strides: tuple[int, ...],
    is_aligned: bool,
    width: int,
    pitch: int,
    to_nhwc: bool,
    to_tf32: bool,
) -> tuple[int, tuple[int, ...], _Plan, tuple[str, ...]] | None:
    """A launch's programs, integers, plan and unaligned pointers. None for unusual strides."""
    steps, batch, channels = shape[:3]
    pixels, pixel_stride = math.prod(shape[3:]), _find_pixel_stride(shape[3:], strides[3:])
    is_channels_last = pixel_stride != 1 and (strides[2] == 1 or channels == 1)
    if pixel_stride is None or not (is_channels_last or pixel_stride == 1 or pixels == 1):
        return None
    inner_size, outer_stride = (
        (channels, pixel_stride) if is_channels_last else (pixels, strides[2])
    )
    outer_strides = (*strides[:2], outer_stride)
    unit = VECTOR if is_aligned and math.gcd(inner_size, *outer_strides) % VECTOR == 0 else 1
    channel_unit, pixel_unit = (unit, 1) if is_channels_last else (1, unit)
    nhwc_unit = 1 if math.gcd(width, pitch) % VECTOR else VECTOR
    tile, tiles = choose_tile(pixels, width)
    plan = _Plan(
        to_nhwc, to_tf32, is_channels_last, tile, unit, channel_unit, pixel_unit, nhwc_unit
    )
    integers = (
        *(batch, channels // channel_unit, width // nhwc_unit, pitch // nhwc_unit),
        *(pixels // pixel_unit, *(stride // unit for stride in outer_strides)),
    )
    unaligned = ("mask",) + ("maps",) * (unit == 1) + ("nhwc",) * (nhwc_unit == 1)
    return steps * batch * tiles, integers, plan, unaligned


def _copy(
    maps: Tensor, nhwc: Tensor, mask: Tensor | None, to_nhwc: bool, to_tf32: bool = False
) -> None:
    is_aligned = maps.data_ptr() % VECTOR_BYTES == 0
    width = nhwc.shape[3]
    pitch = width if nhwc.is_contiguous() else nhwc.stride(2)  # One pixel may have any stride.
    arranged = _arrange(maps.shape, maps.stride(), is_aligned, width, pitch, to_nhwc, to_tf32)
    if arranged is None:
        assert to_nhwc
        if width == maps.shape[2] and not to_tf32:
            return Layout().copy_to_nhwc(maps, nhwc, mask)
        return _copy(maps.contiguous(), nhwc, mask, to_nhwc, to_tf32)
    programs, integers, plan, unaligned = arranged
    copy_maps.launch(programs, (maps, nhwc, mask), integers, plan, unaligned)


class TritonLayout(Layout):
    def __init__(self, rounds_to_tf32: bool) -> None:
        self.rounds_to_tf32 = rounds_to_tf32
        self.key = ("triton", rounds_to_tf32)

    def widen(self, channels: int) -> int:
        return round_up(channels, VECTOR)

    def view_as_nhwc(self, maps: Tensor, dtype: torch.dtype) -> Tensor | None:
        nhwc = super().view_as_nhwc(maps, dtype)
        return None if nhwc is None or nhwc.data_ptr() % VECTOR_BYTES else nhwc

    def copy_to_nhwc(self, maps: Tensor, nhwc: Tensor, mask: Tensor | None = None) -> None:
        _copy(maps, nhwc, mask, to_nhwc=True)

    def copy_from_nhwc(self, nhwc: Tensor, maps: Tensor, mask: Tensor | None = None) -> None:
        _copy(maps, nhwc, mask, to_nhwc=False)

    def pack_weight(self, weight: Tensor, dtype: torch.dtype, widen: bool = False) -> Tensor:
        if not self.rounds_to_tf32:
            return super().pack_weight(weight, dtype, widen)
        filters, channels, *kernel_size = weight.shape
        width = self.widen(channels) if widen else channels
        packed = weight.new_empty((1, filters, math.prod(kernel_size), width), dtype=dtype)
        _copy(weight[None], packed, None, to_nhwc=True, to_tf32=True)
        return packed[0]
