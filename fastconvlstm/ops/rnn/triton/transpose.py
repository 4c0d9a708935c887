# mypy: allow-untyped-defs, allow-incomplete-defs
"""Copies between planar and packed tensors, with reads and writes both coalesced.

Torch's strided copy coalesces only one side, and a cast, a mask or added channels would each cost
it another pass.
"""

import functools
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from fastconvlstm.ops.rnn.channels_last import Layout
from fastconvlstm.ops.rnn.triton.launch import (
    VECTOR,
    VECTOR_BYTES,
    Kernel,
    count_blocks,
    round_up,
)


class _Plan(NamedTuple):
    to_packed: bool
    pixels: int  # Of a tile.
    channels: int
    planar_unit: int  # Sizes and strides come in these units, which shows the compiler that they
    packed_unit: int  # are multiples of a vector.
    warps: int = 4
    stages: int = 1


@Kernel
def transpose(
    planar,
    packed,
    mask,
    batch: tl.int32,
    channel_count: tl.int32,
    packed_units: tl.int32,  # The packed tensor's channels.
    pixel_units: tl.int32,
    step_stride: tl.int64,
    batch_stride: tl.int64,
    channel_stride: tl.int64,
    PLAN: tl.constexpr,
):
    unit: tl.constexpr = PLAN.planar_unit
    sizes = (batch, channel_count, packed_units * PLAN.packed_unit, pixel_units * unit)
    wide_unit = tl.cast(unit, tl.int64)
    strides = (step_stride * wide_unit, batch_stride * wide_unit, channel_stride * wide_unit)
    transpose_tile(
        tl.program_id(0),
        planar,
        packed,
        mask,
        sizes,
        strides,
        PLAN.pixels,
        PLAN.channels,
        PLAN.to_packed,
    )


@triton.jit
def transpose_tile(
    program,
    planar,
    packed,
    mask,
    sizes,
    strides,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    TO_PACKED: tl.constexpr,
):
    batch, channel_count, width, pixel_count = sizes
    step_stride, batch_stride, channel_stride = strides
    across, down = (width + CHANNELS - 1) // CHANNELS, (pixel_count + PIXELS - 1) // PIXELS
    channels = (program % across * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    pixels = (program // across % down * PIXELS + tl.arange(0, PIXELS))[:, None]
    frame = program // across // down

    planar += (frame // batch).to(tl.int64) * step_stride
    planar += (frame % batch).to(tl.int64) * batch_stride
    planar += channels.to(tl.int64) * channel_stride + pixels
    packed += (frame.to(tl.int64) * pixel_count + pixels) * width + channels
    in_planar = (pixels < pixel_count) & (channels < channel_count)
    in_packed = (pixels < pixel_count) & (channels < width)
    is_real = True if mask is None else tl.load(mask + frame) != 0
    if TO_PACKED:
        _copy(planar, in_planar & is_real, packed, in_packed)
    else:
        _copy(packed, in_packed & is_real, planar, in_planar)


@triton.jit
def _copy(source, is_read, target, is_written):
    values = tl.load(source, is_read, other=0.0)
    if values.dtype != target.dtype.element_ty:
        values = values.to(tl.float32)  # Not every pair of dtypes has a direct conversion.
    tl.store(target, values.to(target.dtype.element_ty), is_written)


def choose_tile(pixels: int, width: int) -> tuple[tuple[int, int], int]:
    """A tile's pixels and channels, and how many tiles cover a frame."""
    tile = (16, 64) if pixels <= 16 else (64, 16) if width <= 16 else (64, 32)
    return tile, count_blocks(pixels, tile[0]) * count_blocks(width, tile[1])


@functools.lru_cache(maxsize=1024)
def _arrange(
    shape: torch.Size, strides: tuple[int, ...], width: int, is_aligned: bool, to_packed: bool
) -> tuple[int, tuple[int, ...], _Plan, tuple[str, ...]]:
    """A launch's programs, integers, plan and unaligned pointers."""
    steps, batch, channels, *map_size = shape
    pixels = math.prod(map_size)
    has_vectors = is_aligned and math.gcd(pixels, *strides[:3]) % VECTOR == 0
    planar_unit, packed_unit = VECTOR if has_vectors else 1, 1 if width % VECTOR else VECTOR
    tile, tiles = choose_tile(pixels, width)
    programs = steps * batch * tiles
    in_units = (size // planar_unit for size in (pixels, *strides[:3]))
    unaligned = ("mask",) + ("planar",) * (planar_unit == 1) + ("packed",) * (packed_unit == 1)
    plan = _Plan(to_packed, *tile, planar_unit, packed_unit)
    return programs, (batch, channels, width // packed_unit, *in_units), plan, unaligned


def _transpose(planar: Tensor, packed: Tensor, mask: Tensor | None, to_packed: bool) -> None:
    is_aligned = planar.data_ptr() % VECTOR_BYTES == 0
    programs, integers, plan, unaligned = _arrange(
        planar.shape, planar.stride(), packed.shape[3], is_aligned, to_packed
    )
    transpose.launch(programs, (planar, packed, mask), integers, plan, unaligned)


@functools.lru_cache(maxsize=1024)
def _needs_transposing(map_size: torch.Size, strides: tuple[int, ...]) -> bool:
    """True if each channel's map is contiguous, and more than a pixel."""
    pixels = 1
    for size, stride in zip(map_size[::-1], strides[::-1], strict=True):
        if size > 1 and stride != pixels:
            return False
        pixels *= size
    return pixels > 1


class TritonLayout(Layout):
    def pack(
        self, planar: Tensor, dtype: torch.dtype, mask: Tensor | None = None, widen: bool = False
    ) -> Tensor:
        shape = planar.shape
        width = round_up(shape[2], VECTOR) if widen else shape[2]
        if _needs_transposing(shape[3:], planar.stride()[3:]):
            packed = planar.new_empty((*shape[:2], math.prod(shape[3:]), width), dtype=dtype)
            _transpose(planar, packed, mask, to_packed=True)
            return packed
        packed = super().pack(planar, dtype, mask)
        if width > shape[2]:
            return F.pad(packed, (0, width - shape[2]))
        return packed.clone() if packed.data_ptr() % VECTOR_BYTES else packed

    def unpack(self, packed: Tensor, planar: Tensor, mask: Tensor | None = None) -> None:
        _transpose(planar, packed, mask, to_packed=False)
