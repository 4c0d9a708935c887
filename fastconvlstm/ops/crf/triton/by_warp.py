# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="assignment"
"""Message passing for up to 32 labels: one warp takes a run's nodes in turn, a label to a lane.

A table lives in registers, as a tuple of vectors, and a product is a shuffle and a multiply-add for
each label. When a node follows its child or its parent, as in a chain, its values are still in
registers too. Each step loads the next one's indices, so that it never waits for them.
"""

import triton
import triton.language as tl

from fastconvlstm.ops.crf.triton.messages import (
    finish_marginals,
    finish_messages,
    load_beliefs,
    load_parent_marginals,
    load_row_tops,
    load_scores,
    load_sums,
    nan_to_infinity,
    to_factors,
    to_shares,
    to_weights,
)
from fastconvlstm.ops.crf.triton.state import (
    BY_WARP,
    INFINITY,
    any_of,
    edge_at,
    open_state,
    walker_of,
)
from fastconvlstm.ops.gpu.launch import Kernel

LANES = tl.constexpr(32)
_MINUS_INFINITY_HIGH = tl.constexpr(-(1 << 20))  # The high half of -inf in float64.


@triton.jit
def _find_shift(beliefs):
    """The largest belief, or 0 for -inf.

    A warp finds the largest of 32 integers in one instruction, so this compares the floats' high
    halves as integers and then their low halves. The bits of negative floats are inverted.
    """
    bits = nan_to_infinity(beliefs).to(tl.int64, bitcast=True)
    high, low = (bits >> 32).to(tl.int32), bits.to(tl.int32)
    top_high = tl.max(high ^ ((high >> 31) & 0x7FFFFFFF))
    sign = top_high >> 31
    top_high ^= sign & 0x7FFFFFFF
    top_low = tl.max(tl.where(high == top_high, low ^ sign, 0).to(tl.uint32)) ^ sign.to(tl.uint32)
    top_high = tl.where(top_high == _MINUS_INFINITY_HIGH, 0, top_high)
    return ((top_high.to(tl.int64) << 32) | top_low.to(tl.int64)).to(tl.float64, bitcast=True)


@triton.jit
def _multiply(vector, lines, MAX_PRODUCT: tl.constexpr):
    """Sums each line times its entry of `vector`, in two halves that do not wait for each other."""
    even = tl.full((LANES,), -INFINITY if MAX_PRODUCT else 0.0, vector.dtype)
    odd = even
    for index in tl.static_range(len(lines)):
        entry = tl.gather(vector, tl.full((LANES,), index, tl.int32), 0)
        if MAX_PRODUCT:
            even, odd = odd, tl.maximum(even, lines[index] + entry)
        else:
            even, odd = odd, even + lines[index] * entry
    return tl.maximum(even, odd) if MAX_PRODUCT else even + odd


@triton.jit
def _load_columns(state, table, active, plan: tl.constexpr):
    lane = tl.arange(0, LANES)
    row_top = load_row_tops(state, table, lane, active, plan.size)
    columns = ()
    for label in tl.static_range(plan.size):
        scores = load_scores(state, table, lane, label, active, -INFINITY, plan.size)
        columns += (to_factors(state, scores, row_top, plan.max_product),)
    return columns, row_top.to(tl.float64)


@triton.jit
def _load_rows(state, table, active, SIZE: tl.constexpr):
    lane = tl.arange(0, LANES)
    rows = ()
    for parent_label in tl.static_range(SIZE):
        scores = load_scores(state, table, parent_label, lane, active, -INFINITY, SIZE)
        row_top = load_row_tops(state, table, parent_label, active, SIZE)
        rows += (to_weights(state, scores, row_top),)
    return rows


@Kernel
def upward_by_warp(
    saved,
    transitions,
    batch: tl.int32,
    nodes: tl.int32,
    runs: tl.int32,
    trees: tl.int32,
    tables: tl.int32,
    plan: tl.constexpr,
):
    state = open_state(saved, transitions, batch, nodes, runs, trees, tables, plan.size)
    run, lane = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    if walker_of(state, run) != BY_WARP:
        return
    if plan.shared_table:
        columns, row_top = _load_columns(state, 0, nodes > 0, plan)
    held, held_place = tl.zeros((LANES,), tl.float64), tl.full((), -1, tl.int64)
    position = nodes - 1
    following = edge_at(state, run, position, position >= 0, plan.shared_table)
    while position >= 0:
        edge, position = following, position - 1
        following = edge_at(state, run, position, position >= 0, plan.shared_table)
        if edge.is_linked | edge.is_root:
            is_held = edge.place == held_place
            beliefs = load_beliefs(state, edge, lane, ~is_held, plan.size)
            beliefs = tl.where(is_held, held, beliefs)
            above = state.beliefs + edge.parent_place * plan.size + lane
            is_sent = edge.is_linked & (lane < plan.size)
            held = tl.load(above, is_sent, -INFINITY)
            if not plan.shared_table:
                columns, row_top = _load_columns(state, edge.table, edge.is_linked, plan)

            shift = _find_shift(beliefs)
            tl.store(state.shifts + edge.place, shift)
            factors = to_factors(state, beliefs, shift, plan.max_product)
            products = _multiply(factors, columns, plan.max_product)
            held += finish_messages(state, edge, lane, products, row_top, shift, plan)
            held_place = tl.where(edge.is_linked, edge.parent_place, -1)
            tl.store(above, held, is_sent)
            tl.debug_barrier()


@triton.jit
def _load_step(state, run, position, plan: tl.constexpr):
    """All that the way down reads of a node before its parent's marginals."""
    lane = tl.arange(0, LANES)
    edge = edge_at(state, run, position, position < state.nodes, plan.shared_table)
    is_present = edge.is_linked | edge.is_root
    beliefs = load_beliefs(state, edge, lane, is_present, plan.size)
    shift = tl.load(state.shifts + edge.place, is_present, 0)
    return edge, beliefs, shift, load_sums(state, edge, lane, plan.size)


@Kernel
def downward_by_warp(
    saved,
    transitions,
    marginals,
    batch: tl.int32,
    nodes: tl.int32,
    runs: tl.int32,
    trees: tl.int32,
    tables: tl.int32,
    plan: tl.constexpr,
):
    state = open_state(saved, transitions, batch, nodes, runs, trees, tables, plan.size)
    run, lane = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    if walker_of(state, run) != BY_WARP:
        return
    if plan.shared_table:
        rows = _load_rows(state, 0, nodes > 0, plan.size)
    held, held_place = tl.zeros((LANES,), marginals.dtype.element_ty), tl.full((), -1, tl.int64)
    following = _load_step(state, run, 0, plan)
    for position in range(nodes):
        edge, beliefs, shift, sums = following
        following = _load_step(state, run, position + 1, plan)
        if edge.is_linked | edge.is_root:
            is_held = edge.parent_place == held_place
            above = load_parent_marginals(marginals, edge, lane, ~is_held, plan.size)
            if not plan.shared_table:
                rows = _load_rows(state, edge.table, edge.is_linked, plan.size)

            shares = to_shares(edge, tl.where(is_held, held, above), sums)
            products = _multiply(tl.maximum(shares, 0.0), rows, False)
            held = finish_marginals(
                *(state, marginals, edge, lane, products),
                *(beliefs, shift, any_of(shares < 0), plan.size),
            )
            held_place = edge.place
            tl.debug_barrier()
