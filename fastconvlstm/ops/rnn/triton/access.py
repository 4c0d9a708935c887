# mypy: ignore-errors
"""Loads and stores of a program's tile of rows and channels. A row is a pixel of the batch.

An array is NHWC, (rows, PARTS, C), or where a kernel says so NCHW, (batch, C, pixels). Values are
loaded as float32, or as float64 for that dtype.
"""

import triton
import triton.language as tl


@triton.jit
def locate(program, PLAN: tl.constexpr):
    """A program's rows and first channel. Neighbours share their rows, and so their reads."""
    across: tl.constexpr = (PLAN.hidden_channels + PLAN.channels - 1) // PLAN.channels
    return program // across * PLAN.rows + tl.arange(0, PLAN.rows), program % across * PLAN.channels


@triton.jit
def make_tile(rows, channels, row_count, pixels, PLAN: tl.constexpr):
    exists = (rows[:, None] < row_count) & (channels[None, :] < PLAN.hidden_channels)
    return rows, channels, exists, pixels


@triton.jit
def _address(
    array, tile, PART: tl.constexpr, PARTS: tl.constexpr, NCHW: tl.constexpr, PLAN: tl.constexpr
):
    """An NCHW tile is transposed, because Triton spreads threads along the last axis."""
    rows, channels, _, pixels = tile
    width: tl.constexpr = PARTS * PLAN.hidden_channels
    channels += PART * PLAN.hidden_channels
    if NCHW:
        row_starts = array + (rows // pixels * pixels).to(tl.int64) * width + rows % pixels
        return row_starts[None, :] + channels[:, None].to(tl.int64) * pixels
    else:
        return array + rows[:, None].to(tl.int64) * width + channels[None, :]


@triton.jit
def load(
    array,
    tile,
    PLAN: tl.constexpr,
    PART: tl.constexpr = 0,
    PARTS: tl.constexpr = 1,
    NCHW: tl.constexpr = False,
):
    addresses = _address(array, tile, PART, PARTS, NCHW, PLAN)
    values = tl.load(addresses, tile[2].T if NCHW else tile[2], other=0.0)
    values = values.T if NCHW else values
    return values.to(tl.float64 if PLAN.precision == "float64" else tl.float32)


@triton.jit
def store(
    array,
    values,
    tile,
    PLAN: tl.constexpr,
    PART: tl.constexpr = 0,
    PARTS: tl.constexpr = 1,
    NCHW: tl.constexpr = False,
):
    """Does nothing if `array` is None."""
    if array is not None:
        addresses = _address(array, tile, PART, PARTS, NCHW, PLAN)
        values = values.to(array.dtype.element_ty)
        tl.store(addresses, values.T if NCHW else values, tile[2].T if NCHW else tile[2])


@triton.jit
def load_parameter(parameter, tile, parameter_rows, PLAN: tl.constexpr):
    """The cell's parameter has one row, or one for each pixel of a map."""
    parts = ()
    if parameter is not None:
        rows, channels, exists, pixels = tile
        shared_tile = (rows % parameter_rows, channels, exists, pixels)
        for part in tl.static_range(PLAN.parameter_width):
            parts += (load(parameter, shared_tile, PLAN, part, PLAN.parameter_width),)
    return parts


@triton.jit
def load_mask(mask, rows, row_count, pixels):
    return (tl.load(mask + rows // pixels, rows < row_count, other=0) != 0)[:, None]
