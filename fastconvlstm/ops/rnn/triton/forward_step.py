# mypy: ignore-errors
"""One stage of one step, forward, as a single kernel.

Given weights, the kernel first does its own convolution; without, it is a gate kernel. A program
owns a tile of rows and channels, and reads nothing that its launch writes. The gates' sums are
saved, not their values, since 16 bits lose the slope of a gate that is nearly open.
"""

import triton
import triton.language as tl

from fastconvlstm.ops.gpu.launch import Kernel
from fastconvlstm.ops.rnn.triton import cells
from fastconvlstm.ops.rnn.triton.access import (
    load,
    load_mask,
    load_parameter,
    locate,
    make_tile,
    store,
)
from fastconvlstm.ops.rnn.triton.gemm import add_convolution, take_columns


@triton.jit
def _find_filters(first_channel, OF_INPUT: tl.constexpr, PLAN: tl.constexpr):
    """The weight's row for each column: the tile's channels, once for each of the stage's sums.

    Channels past the end repeat the last. A sum that the weight has no part in gets negative rows.
    """
    columns = tl.arange(0, len(PLAN.input_positions) * PLAN.channels)
    filters = tl.minimum(first_channel + columns % PLAN.channels, PLAN.hidden_channels - 1)
    for index in tl.static_range(len(PLAN.input_positions)):
        position = PLAN.input_positions[index] if OF_INPUT else PLAN.weight_positions[index]
        filters += tl.where(columns // PLAN.channels == index, position * PLAN.hidden_channels, 0)
    return filters


@Kernel
def forward_step(
    from_input,  # These ten are a `ForwardStep`.
    from_hidden,
    bias,
    parameter,
    mask,
    hidden,
    carry,  # NCHW if `PLAN.nchw_states`
    new_hidden,
    new_carry,
    sums,
    frames,  # (rows, in_channels), or None if the input projection is hoisted
    weight_ih,  # (G * C, taps, in_channels)
    weight_hh,  # (G * C, taps, C)
    last_hidden,  # Copies of `new_hidden` and `new_carry`, laid out like `carry`; or None
    last_carry,
    row_count: tl.int32,
    size_0: tl.int32,  # The map's axes; 1 for those that it lacks.
    size_1: tl.int32,
    size_2: tl.int32,
    parameter_rows: tl.int32,
    hidden_terms: tl.int32,  # taps * C, or 1 to cut the sum short while the hidden state is zero
    PLAN: tl.constexpr,
):
    C: tl.constexpr = PLAN.hidden_channels
    OWN: tl.constexpr = len(PLAN.input_positions)  # The sums of this stage.
    rows, first_channel = locate(tl.program_id(0), PLAN)
    map_size, pixels = (size_0, size_1, size_2), size_0 * size_1 * size_2
    if PLAN.terms > 0:
        products = tl.zeros((PLAN.rows, OWN * PLAN.channels), tl.float32)
        where = (tl.minimum(rows, row_count - 1), map_size)
        if frames is not None:
            factors = (frames, weight_ih, _find_filters(first_channel, True, PLAN))
            terms: tl.constexpr = PLAN.taps * PLAN.in_channels
            products = add_convolution(
                products, *factors, *where, 0, terms, PLAN.in_channels, PLAN, False
            )
        if weight_hh is not None:
            factors = (hidden, weight_hh, _find_filters(first_channel, False, PLAN))
            products = add_convolution(products, *factors, *where, 0, hidden_terms, C, PLAN, False)

    PARTS: tl.constexpr = PLAN.channels // PLAN.part
    for part in tl.static_range(PARTS):
        channels = first_channel + part * PLAN.part + tl.arange(0, PLAN.part)
        tile = make_tile(rows, channels, row_count, pixels, PLAN)
        old_carry = load(carry, tile, PLAN, NCHW=PLAN.nchw_states)
        totals = ()
        for index in tl.static_range(PLAN.first_sum):
            totals += (load(sums, tile, PLAN, index, PLAN.sum_count),)
        for index in tl.static_range(OWN):
            if PLAN.terms > 0:
                total = take_columns(products, index * PARTS + part, OWN * PARTS)
            else:
                total = tl.zeros_like(old_carry)
            if from_input is not None and PLAN.input_positions[index] >= 0:
                total += load(from_input, tile, PLAN, PLAN.input_positions[index], PLAN.gates)
            if from_hidden is not None and PLAN.hidden_positions[index] >= 0:
                total += load(
                    from_hidden, tile, PLAN, PLAN.hidden_positions[index], PLAN.stage_gates
                )
            if bias is not None and PLAN.input_positions[index] >= 0:
                offsets = PLAN.input_positions[index] * C + channels[None, :]
                total += tl.load(bias + offsets, channels[None, :] < C, other=0.0).to(total.dtype)
            totals += (total,)
        parameters = load_parameter(parameter, tile, parameter_rows, PLAN)
        for index in tl.static_range(PLAN.first_sum, PLAN.first_sum + OWN):
            store(sums, totals[index], tile, PLAN, index, PLAN.sum_count)
        next_hidden, next_carry = cells.update(totals, old_carry, parameters, PLAN)
        if mask is not None:
            is_real = load_mask(mask, rows, row_count, pixels)
            next_hidden = tl.where(is_real, next_hidden, load(hidden, tile, PLAN))
            next_carry = tl.where(is_real, next_carry, old_carry)
        store(new_hidden, next_hidden, tile, PLAN)
        store(new_carry, next_carry, tile, PLAN)
        store(last_hidden, next_hidden, tile, PLAN, NCHW=PLAN.nchw_states)
        store(last_carry, next_carry, tile, PLAN, NCHW=PLAN.nchw_states)
