# mypy: allow-untyped-defs, allow-incomplete-defs
"""Message passing for many labels or wide trees: the whole card takes one level at a time.

A *task* is one position of the order, for a tile of runs and a tile of labels. Where those runs
share a table, it is a matrix product on tensor cores. The host cannot launch a kernel for each
level, since it never reads the tree. So programs draw tickets for the tasks, in order, and a task
waits until its tile of runs has finished the levels before its own. It only ever waits for lower
tickets, which are held by programs that are already running, so there can be no deadlock.
"""

import triton
import triton.language as tl

from fastconvlstm.ops.crf.triton.messages import (
    as_shift,
    finish_marginals,
    finish_messages,
    largest_in_rows,
    load_beliefs,
    load_row_tops,
    load_scores,
    load_shares,
    to_factors,
    to_weights,
)
from fastconvlstm.ops.crf.triton.state import (
    BY_LEVEL,
    INFINITY,
    any_of,
    clamp_index,
    edge_at,
    open_state,
    tree_of,
    walker_of,
)
from fastconvlstm.ops.gpu.launch import Kernel

COUNTER_STRIDE = tl.constexpr(16)  # Gives each counter a cache line of its own.


@triton.jit
def _multiply(state, edge, vectors, outer, inner, UPWARD: tl.constexpr, plan: tl.constexpr):
    """Each run's vector over the `inner` labels times its table, for the `outer` labels."""
    outer, inner = outer[:, None], inner[None, :]
    if plan.one_table:
        table, active = tl.max(tl.where(edge.is_linked, edge.table, 0)), state.nodes > 0
    else:
        table, active = edge.table[:, :, None], edge.is_linked[:, :, None]
        outer, inner = outer[None, :, :], inner[None, :, :]
    parent_label, label = (outer, inner) if UPWARD else (inner, outer)
    scores = load_scores(state, table, parent_label, label, active, -INFINITY, plan.size)
    row_top = load_row_tops(state, table, parent_label, active, plan.size)
    if UPWARD:
        matrix = to_factors(state, scores, row_top, plan.max_product)
    else:
        matrix = to_weights(state, scores, row_top)
    if plan.dot:
        return tl.dot(vectors, tl.trans(matrix), input_precision="tf32x3")
    elif plan.max_product:
        return tl.max(vectors[:, None, :] + matrix, 2)
    else:
        return tl.sum(vectors[:, None, :] * matrix, 2)


@triton.jit
def _send_messages(state, edge, parent_label, plan: tl.constexpr):
    is_present, chunk = edge.is_linked | edge.is_root, tl.arange(0, plan.chunk)
    largest = tl.full((plan.rows, 1), -INFINITY, tl.float64)
    for first in range(0, plan.size, plan.chunk):
        beliefs = load_beliefs(state, edge, first + chunk[None, :], is_present, plan.size)
        largest = tl.maximum(largest, largest_in_rows(beliefs))
    shift = as_shift(largest)

    nothing = -INFINITY if plan.max_product else 0.0
    products = tl.full((plan.rows, plan.labels), nothing, state.sums.dtype.element_ty)
    for first in range(0, plan.size, plan.chunk):
        beliefs = load_beliefs(state, edge, first + chunk[None, :], is_present, plan.size)
        factors = to_factors(state, beliefs, shift, plan.max_product)
        part = _multiply(state, edge, factors, parent_label, first + chunk, True, plan)
        products = tl.maximum(products, part) if plan.max_product else products + part

    parent_label = parent_label[None, :]
    row_top = load_row_tops(state, edge.table, parent_label, edge.is_linked, plan.size)
    messages = finish_messages(state, edge, parent_label, products, row_top, shift, plan)
    tl.store(state.shifts + edge.place + parent_label, shift, is_present & (parent_label == 0))
    above = state.beliefs + edge.parent_place * plan.size + parent_label
    tl.atomic_add(above, messages, edge.is_linked & (parent_label < plan.size), sem="relaxed")


@triton.jit
def _find_marginals(state, marginals, edge, label, plan: tl.constexpr):
    is_present, chunk = edge.is_linked | edge.is_root, tl.arange(0, plan.chunk)
    beliefs = load_beliefs(state, edge, label[None, :], is_present, plan.size)
    shift = tl.load(state.shifts + edge.place, is_present, 0)
    products = tl.zeros((plan.rows, plan.labels), marginals.dtype.element_ty)
    is_distant = tl.zeros((plan.rows, plan.chunk), tl.int1)
    for first in range(0, plan.size, plan.chunk):
        shares = load_shares(state, marginals, edge, first + chunk[None, :], plan.size)
        is_distant |= shares < 0
        shares = tl.maximum(shares, 0.0)
        products += _multiply(state, edge, shares, label, first + chunk, False, plan)
    products = tl.where(edge.is_linked, products, 0.0)  # The tile's table may hold NaN.
    finish_marginals(
        *(state, marginals, edge, label[None, :], products),
        *(beliefs, shift, any_of(is_distant), plan.size),
    )


@triton.jit
def _count_earlier(state, run, position, active, UPWARD: tl.constexpr):
    """How many positions lie in the levels that must be finished first, for the slowest run."""
    tree = tree_of(state, run)
    depth = tl.load(state.depths + tree * state.nodes + position, active, 0)
    bounds = state.level_bounds + tree * (state.nodes + 1) + clamp_index(depth, state.nodes)
    if UPWARD:
        return state.nodes - tl.min(tl.load(bounds + 1, active, state.nodes))
    else:
        return tl.max(tl.load(bounds, active, 0))


@Kernel
def pass_by_level(
    saved,
    transitions,
    marginals,
    counters,
    batch: tl.int32,
    nodes: tl.int32,
    runs: tl.int32,
    trees: tl.int32,
    tables: tl.int32,
    plan: tl.constexpr,
):
    """Goes up, or down if there are `marginals` to fill.

    `counters` start at zero. They count the tickets, and then each tile's finished tasks.
    """
    state = open_state(saved, transitions, batch, nodes, runs, trees, tables, plan.size)
    UPWARD: tl.constexpr = marginals is None
    PARTS: tl.constexpr = (plan.size + plan.labels - 1) // plan.labels
    tiles = tl.cdiv(state.runs, plan.rows)
    ticket = tl.atomic_add(counters, 1, sem="relaxed")
    while ticket < state.nodes * tiles * PARTS:
        step, tile = ticket // PARTS // tiles, ticket // PARTS % tiles
        run = tile * plan.rows + tl.arange(0, plan.rows)[:, None]
        active = walker_of(state, run) == BY_LEVEL
        if any_of(active):
            position = state.nodes - 1 - step if UPWARD else step
            edge = edge_at(state, run, position, active, plan.shared_table)
            label = (ticket % PARTS).to(tl.int32) * plan.labels + tl.arange(0, plan.labels)
            earlier = tl.minimum(_count_earlier(state, run, position, active, UPWARD), step)
            finished = counters + (1 + tile) * COUNTER_STRIDE
            while tl.atomic_add(finished, 0, sem="acquire") < earlier * PARTS:
                pass
            tl.debug_barrier()
            if UPWARD:
                _send_messages(state, edge, label, plan)
            else:
                _find_marginals(state, marginals, edge, label, plan)
            tl.debug_barrier()
            tl.atomic_add(finished, 1, sem="release")
        ticket = tl.atomic_add(counters, 1, sem="relaxed")
