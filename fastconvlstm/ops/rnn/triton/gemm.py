# mypy: allow-untyped-defs, allow-incomplete-defs
"""A convolution as an implicit GEMM.

A row is a pixel of the batch, a column is a filter, and the sum runs over taps and then channels.
The left operand is never built: each block of it is gathered from the NHWC maps.
"""

import triton
import triton.language as tl

from fastconvlstm.ops.gpu.launch import INTERPRETED

_HAS_PTX = tl.constexpr(not INTERPRETED)


@triton.jit
def round_to_tf32(values):
    """Tensor cores would cut the low bits off, which doubles the error and shrinks every sum."""
    if _HAS_PTX:  # The interpreter multiplies in full float32.
        values = tl.inline_asm_elementwise(
            "cvt.rna.tf32.f32 $0, $1;", "=r,r", [values], tl.float32, is_pure=True, pack=1
        )
    return values


@triton.jit
def _follow_tap(
    position, size, tap, SIZE: tl.constexpr, MODE: tl.constexpr, TRANSPOSED: tl.constexpr
):
    """Along one axis: how far a tap reaches from each position, and whether it finds a pixel."""
    reach = tap - (SIZE - 1) // 2
    if TRANSPOSED:
        # Mirroring and repeating send several pixels to one, which a gather cannot undo.
        tl.static_assert(MODE == "zeros" or MODE == "circular")
        reach = -reach
    source = position + reach
    if MODE == "reflect":
        source = tl.where(source < size, tl.abs(source), 2 * (size - 1) - source)
    elif MODE == "replicate":
        source = tl.minimum(tl.maximum(source, 0), size - 1)
    elif MODE == "circular":
        source = tl.where(source < 0, source + size, tl.where(source < size, source, source - size))
    if MODE != "zeros":
        reach = source - position
    return reach, source.to(tl.uint32) < size.to(tl.uint32)


@triton.jit
def add_convolution(
    sums,
    maps,
    weight,
    filters,
    rows,
    map_size,
    first_term,
    end_term,
    CHANNELS: tl.constexpr,
    PLAN: tl.constexpr,
    TRANSPOSED: tl.constexpr,
):
    """Adds whole blocks of terms, from the one that starts at `first_term` until `end_term`.

    `maps` is (rows, CHANNELS) and `weight` (filters, taps, CHANNELS). Every row exists. A negative
    filter is zero. For TF32, the weight has been rounded already.
    """
    TERMS: tl.constexpr = PLAN.taps * CHANNELS
    rows = rows[:, None]
    filter_starts = weight + filters[None, :].to(tl.int64) * TERMS
    for start in range(first_term, end_term, PLAN.terms):
        terms = tl.multiple_of(start, PLAN.terms) + tl.arange(0, PLAN.terms)
        is_term = terms < TERMS if TERMS % PLAN.terms else tl.full(terms.shape, True, tl.int1)
        tap, channel = terms[None, :] // CHANNELS, terms[None, :] % CHANNELS
        sources, is_read = rows, is_term[None, :]
        position, stride = rows, 1
        for axis in tl.static_range(len(PLAN.kernel_size) - 1, -1, -1):
            size = map_size[axis]
            if PLAN.kernel_size[axis] > 1:
                reach, is_inside = _follow_tap(
                    position % size,
                    size,
                    tap % PLAN.kernel_size[axis],
                    PLAN.kernel_size[axis],
                    PLAN.padding_mode,
                    TRANSPOSED,
                )
                sources = sources + reach * stride
                if PLAN.padding_mode == "zeros":
                    is_read = is_read & is_inside
            tap, position, stride = tap // PLAN.kernel_size[axis], position // size, stride * size
        pixels = tl.load(maps + sources.to(tl.int64) * CHANNELS + channel, is_read, other=0.0)
        if PLAN.precision == "tf32":
            pixels = round_to_tf32(pixels)
        is_weight = is_term[:, None]
        if not TRANSPOSED and PLAN.sum_count > PLAN.gates:
            is_weight = is_weight & (filters[None, :] >= 0)
        weights = tl.load(filter_starts + terms[:, None], is_weight, other=0.0)
        sums = tl.dot(pixels, weights, sums, input_precision=PLAN.precision)
    return sums


@triton.jit
def take_columns(tile, PART: tl.constexpr, PARTS: tl.constexpr):
    """One of 2**n equal blocks of columns. A thread holds some of each, so nothing moves."""
    if PARTS > 1:
        halves = tl.split(tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1))
        tile = take_columns(halves[PART // (PARTS // 2)], PART % (PARTS // 2), PARTS // 2)
    return tile
