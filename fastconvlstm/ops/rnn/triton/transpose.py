# mypy: allow-untyped-defs, allow-incomplete-defs
"""Copies a tile between users' maps and an NHWC tensor, with reads and writes both coalesced.

Torch's strided copy coalesces only one side, and a cast, a mask, added channels or rounding would
each cost it another pass.
"""

import triton
import triton.language as tl

from fastconvlstm.ops.gpu.launch import count_blocks
from fastconvlstm.ops.rnn.triton.gemm import round_to_tf32


def choose_tile(pixels: int, width: int) -> tuple[tuple[int, int], int]:
    """A tile's pixels and channels, and how many tiles cover a frame."""
    tile = (16, 64) if pixels <= 16 else (64, 16) if width <= 16 else (64, 32)
    return tile, count_blocks(pixels, tile[0]) * count_blocks(width, tile[1])


@triton.jit
def transpose_tile(
    program,
    maps,
    nhwc,
    mask,
    sizes,
    strides,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    TO_NHWC: tl.constexpr,
    TO_TF32: tl.constexpr,
):
    """`nhwc` has `width` channels, of which the maps have the first, in rows `pitch` apart."""
    batch, channel_count, width, pitch, pixel_count = sizes
    step_stride, batch_stride, channel_stride, pixel_stride = strides
    across, down = (width + CHANNELS - 1) // CHANNELS, (pixel_count + PIXELS - 1) // PIXELS
    channels = (program % across * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    pixels = (program // across % down * PIXELS + tl.arange(0, PIXELS))[:, None]
    frame = program // across // down

    maps += (frame // batch).to(tl.int64) * step_stride
    maps += (frame % batch).to(tl.int64) * batch_stride
    maps += channels.to(tl.int64) * channel_stride + pixels.to(tl.int64) * pixel_stride
    nhwc += (frame.to(tl.int64) * pixel_count + pixels) * pitch + channels
    in_maps = (pixels < pixel_count) & (channels < channel_count)
    in_nhwc = (pixels < pixel_count) & (channels < width)
    is_real = True if mask is None else tl.load(mask + frame) != 0
    if TO_NHWC:
        _copy(maps, in_maps & is_real, nhwc, in_nhwc, TO_TF32)
    else:
        _copy(nhwc, in_nhwc & is_real, maps, in_maps, TO_TF32)


@triton.jit
def _copy(source, is_read, target, is_written, TO_TF32: tl.constexpr):
    values = tl.load(source, is_read, other=0.0)
    if values.dtype != target.dtype.element_ty:
        values = values.to(tl.float32)  # Not every pair of dtypes has a direct conversion.
    if TO_TF32:
        values = round_to_tf32(values)
    tl.store(target, values.to(target.dtype.element_ty), is_written)
