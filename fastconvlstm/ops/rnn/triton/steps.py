# mypy: ignore-errors
"""One step forward and one step backward, each a single kernel.

The leading arguments are the fields of `ForwardStep` and `BackwardStep`. Given weights, a kernel
first does its own convolution; without, it is a gate kernel. A program owns a tile of rows and
channels, and reads nothing that its launch writes. `gates` keeps the sums, since 16 bits lose the
slope of a gate that is nearly open.

With `PLAN.planar`, the old cell state and all gradients have the caller's layout.
"""

import triton
import triton.language as tl

from fastconvlstm.ops.rnn.triton.gates import differentiate, update_state
from fastconvlstm.ops.rnn.triton.launch import Kernel
from fastconvlstm.ops.rnn.triton.product import add_convolution, take_columns


@triton.jit
def _locate(program, PLAN: tl.constexpr):
    """A program's rows and first channel. Neighbours share their rows, and so their reads."""
    across: tl.constexpr = (PLAN.hidden_channels + PLAN.channels - 1) // PLAN.channels
    return program // across * PLAN.rows + tl.arange(0, PLAN.rows), program % across * PLAN.channels


@triton.jit
def _make_tile(rows, channels, row_count, pixels, PLAN: tl.constexpr):
    exists = (rows[:, None] < row_count) & (channels[None, :] < PLAN.hidden_channels)
    return rows, channels, exists, pixels


@triton.jit
def _address(
    array, tile, PART: tl.constexpr, PARTS: tl.constexpr, PLANAR: tl.constexpr, PLAN: tl.constexpr
):
    """Points at a tile of a (rows, PARTS, C) array, or of a planar (batch, PARTS, C, pixels).

    The planar tile is transposed, because Triton spreads threads along the last axis.
    """
    rows, channels, _, pixels = tile
    width: tl.constexpr = PARTS * PLAN.hidden_channels
    channels += PART * PLAN.hidden_channels
    if PLANAR:
        row_starts = array + (rows // pixels * pixels).to(tl.int64) * width + rows % pixels
        return row_starts[None, :] + channels[:, None].to(tl.int64) * pixels
    else:
        return array + rows[:, None].to(tl.int64) * width + channels[None, :]


@triton.jit
def _load(
    array,
    tile,
    PLAN: tl.constexpr,
    PART: tl.constexpr = 0,
    PARTS: tl.constexpr = 1,
    PLANAR: tl.constexpr = False,
):
    addresses = _address(array, tile, PART, PARTS, PLANAR, PLAN)
    values = tl.load(addresses, tile[2].T if PLANAR else tile[2], other=0.0)
    values = values.T if PLANAR else values
    return values.to(tl.float64 if PLAN.precision == "float64" else tl.float32)


@triton.jit
def _store(
    array,
    values,
    tile,
    PLAN: tl.constexpr,
    PART: tl.constexpr = 0,
    PARTS: tl.constexpr = 1,
    PLANAR: tl.constexpr = False,
):
    if array is not None:
        addresses = _address(array, tile, PART, PARTS, PLANAR, PLAN)
        values = values.to(array.dtype.element_ty)
        tl.store(addresses, values.T if PLANAR else values, tile[2].T if PLANAR else tile[2])


@triton.jit
def _load_peepholes(peephole, tile, peephole_rows, PLAN: tl.constexpr):
    peepholes = ()
    if peephole is not None:
        rows, channels, exists, pixels = tile
        shared_tile = (rows % peephole_rows, channels, exists, pixels)
        for gate in tl.static_range(3):
            peepholes += (_load(peephole, shared_tile, PLAN, gate, 3),)
    return peepholes


@triton.jit
def _is_real(mask, rows, row_count, pixels):
    return (tl.load(mask + rows // pixels, rows < row_count, other=0) != 0)[:, None]


@Kernel
def forward_step(
    from_input,
    from_hidden,
    bias,
    peephole,
    mask,
    hidden,
    cell,
    new_hidden,
    new_cell,
    gates,
    frames,  # (rows, in_channels), or None if the input's convolution is hoisted
    weight_ih,  # (4C, taps, in_channels)
    weight_hh,  # (4C, taps, C)
    h_n,  # Planar copies of the new states, or None
    c_n,
    row_count: tl.int32,
    size_0: tl.int32,  # The map's axes; 1 for those that it lacks.
    size_1: tl.int32,
    size_2: tl.int32,
    peephole_rows: tl.int32,
    hidden_terms: tl.int32,  # taps * C, or 1 to cut the sum short while the hidden state is zero
    PLAN: tl.constexpr,
):
    C: tl.constexpr = PLAN.hidden_channels
    rows, first_channel = _locate(tl.program_id(0), PLAN)
    map_size, pixels = (size_0, size_1, size_2), size_0 * size_1 * size_2
    if weight_hh is not None:
        # The tile's channels once for each gate. Rows and channels past the end repeat the last.
        columns = tl.arange(0, 4 * PLAN.channels)
        filters = tl.minimum(first_channel + columns % PLAN.channels, C - 1)
        filters += columns // PLAN.channels * C
        at = (tl.minimum(rows, row_count - 1), filters, map_size)
        products = tl.zeros((PLAN.rows, 4 * PLAN.channels), tl.float32)
        if frames is not None:
            terms: tl.constexpr = PLAN.taps * PLAN.in_channels
            products = add_convolution(
                products, frames, weight_ih, *at, 0, terms, PLAN.in_channels, PLAN, False
            )
        products = add_convolution(
            products, hidden, weight_hh, *at, 0, hidden_terms, C, PLAN, False
        )

    PARTS: tl.constexpr = PLAN.channels // PLAN.part
    for part in tl.static_range(PARTS):
        channels = first_channel + part * PLAN.part + tl.arange(0, PLAN.part)
        tile = _make_tile(rows, channels, row_count, pixels, PLAN)
        old_cell = _load(cell, tile, PLAN, PLANAR=PLAN.planar)
        sums = ()
        for gate in tl.static_range(4):
            if weight_hh is not None:
                total = take_columns(products, PLAN.positions[gate] * PARTS + part, 4 * PARTS)
            else:
                total = tl.zeros_like(old_cell)
            if from_input is not None:
                total += _load(from_input, tile, PLAN, PLAN.positions[gate], 4)
            if from_hidden is not None:
                total += _load(from_hidden, tile, PLAN, PLAN.positions[gate], 4)
            if bias is not None:
                offsets = PLAN.positions[gate] * C + channels[None, :]
                total += tl.load(bias + offsets, channels[None, :] < C, other=0.0).to(total.dtype)
            sums += (total,)
        peepholes = _load_peepholes(peephole, tile, peephole_rows, PLAN)
        for gate in tl.static_range(4):
            _store(gates, sums[gate], tile, PLAN, PLAN.positions[gate], 4)
        next_hidden, next_cell, _ = update_state(sums, old_cell, peepholes, PLAN)
        if mask is not None:
            is_real = _is_real(mask, rows, row_count, pixels)
            next_hidden = tl.where(is_real, next_hidden, _load(hidden, tile, PLAN))
            next_cell = tl.where(is_real, next_cell, old_cell)
        _store(new_hidden, next_hidden, tile, PLAN)
        _store(new_cell, next_cell, tile, PLAN)
        _store(h_n, next_hidden, tile, PLAN, PLANAR=True)
        _store(c_n, next_cell, tile, PLAN, PLANAR=True)


@triton.jit
def _convolve_back(
    later_grad_gates, weight, rows, first_channel, row_count, map_size, share, PLAN: tl.constexpr
):
    """One share of the hidden state's gradient through the next step's convolution."""
    C: tl.constexpr = PLAN.hidden_channels
    blocks: tl.constexpr = (PLAN.taps * 4 * C + PLAN.terms - 1) // PLAN.terms
    return add_convolution(
        tl.zeros((PLAN.rows, PLAN.channels), tl.float32),
        later_grad_gates,
        weight,
        tl.minimum(rows, row_count - 1),
        tl.minimum(first_channel + tl.arange(0, PLAN.channels), C - 1),
        map_size,
        share * blocks // PLAN.shares * PLAN.terms,
        (share + 1) * blocks // PLAN.shares * PLAN.terms,
        4 * C,
        PLAN,
        True,
    )


@Kernel
def backward_shares(
    from_later,  # Written: (shares, rows, C) float32
    later_grad_gates,
    weight,
    row_count: tl.int32,
    size_0: tl.int32,
    size_1: tl.int32,
    size_2: tl.int32,
    PLAN: tl.constexpr,
):
    """A small map has too few tiles to fill a card, so several programs share each long sum."""
    share = tl.program_id(0) % PLAN.shares
    rows, first_channel = _locate(tl.program_id(0) // PLAN.shares, PLAN)
    map_size = (size_0, size_1, size_2)
    products = _convolve_back(
        later_grad_gates, weight, rows, first_channel, row_count, map_size, share, PLAN
    )
    tile = _make_tile(rows, first_channel + tl.arange(0, PLAN.channels), row_count, 1, PLAN)
    _store(from_later + share.to(tl.int64) * row_count * PLAN.hidden_channels, products, tile, PLAN)


@Kernel
def backward_step(
    gates,
    peephole,
    mask,
    cell,
    new_cell,  # Not read: finding it again costs less.
    from_later,  # (shares, rows, C)
    grad_output,
    grad_new_hidden,
    grad_new_cell,
    grad_gates,
    grad_hidden,
    grad_cell,
    grad_peephole,
    later_grad_gates,  # (rows, 4C)
    weight,  # weight_hh as (C, taps, 4C)
    row_count: tl.int32,
    size_0: tl.int32,
    size_1: tl.int32,
    size_2: tl.int32,
    peephole_rows: tl.int32,
    PLAN: tl.constexpr,
):
    rows, first_channel = _locate(tl.program_id(0), PLAN)
    map_size, pixels = (size_0, size_1, size_2), size_0 * size_1 * size_2
    if weight is not None:
        products = _convolve_back(
            later_grad_gates, weight, rows, first_channel, row_count, map_size, 0, PLAN
        )
    PARTS: tl.constexpr = PLAN.channels // PLAN.part
    for part in tl.static_range(PARTS):
        channels = first_channel + part * PLAN.part + tl.arange(0, PLAN.part)
        tile = _make_tile(rows, channels, row_count, pixels, PLAN)
        old_cell = _load(cell, tile, PLAN, PLANAR=PLAN.planar)
        of_new_cell = _load(grad_new_cell, tile, PLAN, PLANAR=PLAN.planar)
        of_state = (
            tl.zeros_like(old_cell) if weight is None else take_columns(products, part, PARTS)
        )
        if from_later is not None:
            for share in tl.static_range(PLAN.shares):
                start = row_count.to(tl.int64) * (share * PLAN.hidden_channels)
                of_state += _load(from_later + start, tile, PLAN)
        if grad_new_hidden is not None:
            of_state += _load(grad_new_hidden, tile, PLAN, PLANAR=PLAN.planar)
        of_hidden = of_state
        if grad_output is not None:
            of_hidden += _load(grad_output, tile, PLAN)
        sums = ()
        for gate in tl.static_range(4):
            sums += (_load(gates, tile, PLAN, PLAN.positions[gate], 4),)
        peepholes = _load_peepholes(peephole, tile, peephole_rows, PLAN)
        _, next_cell, slopes = update_state(sums, old_cell, peepholes, PLAN)
        of_sums, of_cell = differentiate(slopes, peepholes, of_hidden, of_new_cell)

        is_real = True
        if mask is not None:
            is_real = _is_real(mask, rows, row_count, pixels)
            of_cell = tl.where(is_real, of_cell, of_new_cell)
            _store(grad_hidden, tl.where(is_real, 0, of_state), tile, PLAN)
        _store(grad_cell, of_cell, tile, PLAN, PLANAR=PLAN.planar)
        for gate in tl.static_range(4):
            of_sum = tl.where(is_real, of_sums[gate], 0)
            _store(grad_gates, of_sum, tile, PLAN, PLAN.positions[gate], 4, PLANAR=PLAN.planar)
        if grad_peephole is not None:
            terms = (of_sums[0] * old_cell, of_sums[1] * old_cell, of_sums[3] * next_cell)
            for gate in tl.static_range(3):
                total = _load(grad_peephole, tile, PLAN, gate, 3) + tl.where(
                    is_real, terms[gate], 0
                )
                _store(grad_peephole, total, tile, PLAN, gate, 3)
