# mypy: ignore-errors
"""One stage of one step, backward, as a single kernel, or as two with split-K.

Given a weight, the kernel first finds `from_later` by its own convolution; without, it is a gate
kernel. With `PLAN.nchw_states`, the carry and the gradients of the states are NCHW.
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
def _convolve_back(
    later_gradient, weight, rows, first_channel, row_count, map_size, split, PLAN: tl.constexpr
):
    """One split of the gradient of `new_hidden` through the convolution that follows."""
    channels: tl.constexpr = PLAN.later_gates * PLAN.hidden_channels
    blocks: tl.constexpr = (PLAN.taps * channels + PLAN.terms - 1) // PLAN.terms
    return add_convolution(
        tl.zeros((PLAN.rows, PLAN.channels), tl.float32),
        later_gradient,
        weight,
        tl.minimum(first_channel + tl.arange(0, PLAN.channels), PLAN.hidden_channels - 1),
        tl.minimum(rows, row_count - 1),
        map_size,
        split * blocks // PLAN.splits * PLAN.terms,
        (split + 1) * blocks // PLAN.splits * PLAN.terms,
        channels,
        PLAN,
        True,
    )


@Kernel
def backward_splits(
    from_later,  # Written: (splits, rows, C) float32
    later_gradient,
    weight,
    row_count: tl.int32,
    size_0: tl.int32,
    size_1: tl.int32,
    size_2: tl.int32,
    PLAN: tl.constexpr,
):
    """A small map has too few tiles to fill a card, so several programs share each long sum."""
    split = tl.program_id(0) % PLAN.splits
    rows, first_channel = locate(tl.program_id(0) // PLAN.splits, PLAN)
    map_size = (size_0, size_1, size_2)
    products = _convolve_back(
        later_gradient, weight, rows, first_channel, row_count, map_size, split, PLAN
    )
    tile = make_tile(rows, first_channel + tl.arange(0, PLAN.channels), row_count, 1, PLAN)
    store(from_later + split.to(tl.int64) * row_count * PLAN.hidden_channels, products, tile, PLAN)


@Kernel
def backward_step(
    sums,  # These fourteen are a `BackwardStep`.
    parameter,
    mask,
    carry,
    new_carry,  # Not read: finding it again costs less.
    from_later,  # (splits, rows, C)
    grad_output,
    grad_new_hidden,
    grad_new_carry,
    grad_from_input,
    grad_from_hidden,
    grad_hidden,
    grad_carry,
    grad_parameter,
    later_gradient,  # (rows, later_gates * C)
    weight,  # The later stage's rows of weight_hh, as (C, taps, later_gates * C)
    row_count: tl.int32,
    size_0: tl.int32,
    size_1: tl.int32,
    size_2: tl.int32,
    parameter_rows: tl.int32,
    PLAN: tl.constexpr,
):
    rows, first_channel = locate(tl.program_id(0), PLAN)
    map_size, pixels = (size_0, size_1, size_2), size_0 * size_1 * size_2
    if weight is not None:
        products = _convolve_back(
            later_gradient, weight, rows, first_channel, row_count, map_size, 0, PLAN
        )
    PARTS: tl.constexpr = PLAN.channels // PLAN.part
    for part in tl.static_range(PARTS):
        channels = first_channel + part * PLAN.part + tl.arange(0, PLAN.part)
        tile = make_tile(rows, channels, row_count, pixels, PLAN)
        old_carry = load(carry, tile, PLAN, NCHW=PLAN.nchw_states)
        of_new_carry = load(grad_new_carry, tile, PLAN, NCHW=PLAN.nchw_states)
        if weight is None:
            of_state = tl.zeros_like(old_carry)
        else:
            of_state = take_columns(products, part, PARTS)
        if from_later is not None:
            for split in tl.static_range(PLAN.splits):
                start = row_count.to(tl.int64) * (split * PLAN.hidden_channels)
                of_state += load(from_later + start, tile, PLAN)
        if grad_new_hidden is not None:
            of_state += load(grad_new_hidden, tile, PLAN, NCHW=PLAN.nchw_states)
        of_hidden = of_state
        if grad_output is not None:
            of_hidden += load(grad_output, tile, PLAN)
        totals = ()
        for index in tl.static_range(PLAN.sum_count):  # The compiler drops those that go unused.
            totals += (load(sums, tile, PLAN, index, PLAN.sum_count),)
        parameters = load_parameter(parameter, tile, parameter_rows, PLAN)
        of_sums, of_carry, of_parameters = cells.differentiate(
            totals, old_carry, parameters, of_hidden, of_new_carry, PLAN
        )

        is_real = True
        if mask is not None:
            is_real = load_mask(mask, rows, row_count, pixels)
            of_carry = tl.where(is_real, of_carry, of_new_carry)
            store(grad_hidden, tl.where(is_real, 0, of_state), tile, PLAN)
        store(grad_carry, of_carry, tile, PLAN, NCHW=PLAN.nchw_states)
        for index in tl.static_range(len(PLAN.input_positions)):
            of_sum = tl.where(is_real, of_sums[index], 0)
            if PLAN.input_positions[index] >= 0:
                store(grad_from_input, of_sum, tile, PLAN, PLAN.input_positions[index], PLAN.gates)
            if PLAN.hidden_positions[index] >= 0:
                store(
                    grad_from_hidden,
                    of_sum,
                    tile,
                    PLAN,
                    PLAN.hidden_positions[index],
                    PLAN.stage_gates,
                )
        if grad_parameter is not None:
            for index in tl.static_range(PLAN.parameter_width):
                total = load(grad_parameter, tile, PLAN, index, PLAN.parameter_width)
                total += tl.where(is_real, of_parameters[index], 0)
                store(grad_parameter, total, tile, PLAN, index, PLAN.parameter_width)
