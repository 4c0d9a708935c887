# mypy: allow-untyped-defs, allow-incomplete-defs
"""The kernels after the way down. They turn marginals into gradients, all nodes at once.

A score's gradient is its marginal in the free run, less that in the clamped run. Where a sample's
labels are all known, the latter is 1 for the gold labels and 0 for others.
"""

import triton
import triton.language as tl

from fastconvlstm.ops.crf.triton.messages import (
    distant_pairs,
    load_beliefs,
    load_row_tops,
    load_scores,
    load_shares,
    to_weights,
)
from fastconvlstm.ops.crf.triton.state import (
    INFINITY,
    any_of,
    clamp_index,
    is_walked,
    load_edge,
    open_state,
    sample_of,
)
from fastconvlstm.ops.gpu.launch import Kernel


@triton.jit
def _scale_of(state, grad_values, divisor, sample, active):
    """What multiplies a sample's marginals: NaN if its result is, and 0 if it is impossible."""
    result = tl.load(state.results + sample, active, INFINITY)
    scale = tl.where(result == result, 1.0, result)
    if grad_values is not None:
        incoming = tl.load(grad_values + tl.where(divisor == 0, sample, 0), active, 0)
        scale *= incoming / tl.maximum(divisor, 1)
    return tl.where(tl.abs(result) == INFINITY, 0.0, scale).to(state.sums.dtype.element_ty)


@triton.jit
def _normalise(pointers, active):
    """Takes out the rounding that builds up along a deep tree, in place for `sum_pairs`."""
    found = tl.load(pointers, active, 0)
    whole = tl.sum(found, 1, keep_dims=True)
    found = tl.where(whole > 0, tl.minimum(found / whole, 1.0), 0.0)
    tl.debug_barrier()  # Another warp may hold a copy of a value, and must have read it.
    tl.store(pointers, found, active)
    return found


@triton.jit
def _keep_allowed(gradient, allowed, index, inside):
    if allowed is not None:
        gradient = tl.where(tl.load(allowed + index, inside, 0) != 0, gradient, 0.0)
    return gradient


@Kernel
def sum_nodes(
    saved,
    transitions,
    marginals,
    grad_values,
    labels,
    allowed_start,
    allowed_end,
    of_emissions,
    of_start,
    of_end,
    batch: tl.int32,
    nodes: tl.int32,
    runs: tl.int32,
    trees: tl.int32,
    tables: tl.int32,
    divisor: tl.int32,
    start_stride: tl.int32,
    plan: tl.constexpr,
):
    """A program for each tile of a sample's nodes. `of_emissions` may be `marginals` itself.

    `of_start` and `of_end` get a row for each program, or for each source if `start_stride` > 0.
    """
    state = open_state(saved, transitions, batch, nodes, runs, trees, tables, plan.size)
    program, tiles = tl.program_id(0), tl.cdiv(nodes, plan.rows)
    sample = (program // tiles).to(tl.int64)
    node = program % tiles * plan.rows + tl.arange(0, plan.rows)[:, None]
    label = tl.arange(0, plan.labels)[None, :]
    edge = load_edge(state, sample, node, node < nodes, True)
    inside = (node < nodes) & (label < plan.size)
    is_present = inside & (edge.is_linked | edge.is_root)
    cell = edge.place * plan.size + label

    found = _normalise(marginals + cell, is_present)
    if runs > batch:
        if is_walked(state, batch + sample):
            found -= _normalise(marginals + state.batch * nodes * plan.size + cell, is_present)
        elif labels is not None:
            found -= (tl.load(labels + edge.place, node < nodes, -1) == label).to(found.dtype)
    found = tl.where(
        is_present, found * _scale_of(state, grad_values, divisor, sample, nodes > 0), 0
    )
    tl.debug_barrier()
    tl.store(of_emissions + cell, found, inside)

    row, is_label = program.to(tl.int64) * plan.size + label, label < plan.size
    if of_start is not None:
        of_roots = _keep_allowed(tl.where(edge.is_root, found, 0.0), allowed_start, label, is_label)
        if start_stride > 0:
            tl.store(of_start + cell, of_roots, inside)
        else:
            tl.store(of_start + row, tl.sum(of_roots, 0, keep_dims=True), is_label)
    if of_end is not None:
        of_leaf = tl.where(node == tl.load(state.leaves + sample), found, 0.0)
        of_leaf = _keep_allowed(of_leaf, allowed_end, label, is_label)
        tl.store(of_end + row, tl.sum(of_leaf, 0, keep_dims=True), is_label)


@triton.jit
def _sum_outer_products(left, right, DOT: tl.constexpr):
    if DOT:
        return tl.dot(tl.trans(left), right, input_precision="tf32x3")
    else:
        return tl.sum(left[:, :, None] * right[:, None, :], 0)


@triton.jit
def _load_user(state, grad_values, divisor, place, table, plan: tl.constexpr):
    """A place's run and edge, and the edge's signed scale, which is 0 unless it uses `table`."""
    inside = place < state.runs * state.nodes
    run = (place.to(tl.int32) // state.nodes.to(tl.int32)).to(tl.int64)
    edge = load_edge(state, run, place - run * state.nodes, inside, plan.shared_table)
    is_user = edge.is_linked & (edge.table == table)
    scale = _scale_of(state, grad_values, divisor, sample_of(state, run), is_user)
    return run, edge, tl.where(run < state.batch, scale, -scale)


@Kernel
def sum_pairs(
    saved,
    transitions,
    marginals,
    grad_values,
    labels,
    allowed,
    sums,
    batch: tl.int32,
    nodes: tl.int32,
    runs: tl.int32,
    trees: tl.int32,
    tables: tl.int32,
    divisor: tl.int32,
    slots: tl.int32,
    stride: tl.int32,
    splits: tl.int32,
    plan: tl.constexpr,
):
    """Sums pair marginals into `sums`, (splits, slots, labels, labels), without atomics.

    A slot is a table, or a source if `plan.by_source`. Its edges lie `stride` places apart, and a
    program takes one split of them for one tile of the table. Their ordinary pairs add up to the
    table's weights times a sum of outer products.
    """
    state = open_state(saved, transitions, batch, nodes, runs, trees, tables, plan.size)
    PARTS: tl.constexpr = (plan.size + plan.labels - 1) // plan.labels
    program, SIZE = tl.program_id(0), plan.size
    parent_label = program // PARTS % PARTS * plan.labels + tl.arange(0, plan.labels)
    label = (program % PARTS * plan.labels + tl.arange(0, plan.labels))[None, :]
    target = (program // (PARTS * PARTS)).to(tl.int64)
    slot, split = target % slots, target // slots
    table = clamp_index(tl.load(state.table_indices + slot), tables) if plan.by_source else slot

    products = tl.zeros((plan.labels, plan.labels), sums.dtype.element_ty)
    others = tl.zeros_like(products)
    step = stride.to(tl.int64)
    span = step * plan.rows
    for first in range(split * span + slot % stride, state.runs * nodes, splits * span):
        place = first + tl.arange(0, plan.rows)[:, None] * step
        run, edge, scale = _load_user(state, grad_values, divisor, place, table, plan)
        has_marginals = (scale != 0) & is_walked(state, run)
        if any_of(has_marginals):
            shares = load_shares(state, marginals, edge, parent_label[None, :], plan.size)
            shares = tl.where(has_marginals, shares, 0.0)
            beliefs = load_beliefs(state, edge, label, has_marginals, plan.size)
            shift = tl.load(state.shifts + edge.place, has_marginals, 0)
            left = tl.where(has_marginals, tl.where(shares < 0, 0.0, shares) * scale, 0.0)
            products += _sum_outer_products(left, to_weights(state, beliefs, shift), plan.dot)
            if any_of(shares < 0):
                for row in range(plan.rows):
                    one = first + tl.full((1, 1), row, tl.int64) * step
                    others += _distant_pairs_of(
                        *(state, marginals, grad_values, divisor, one),
                        *(table, parent_label[:, None], label, plan),
                    )
        if labels is not None:
            is_gathered = (scale != 0) & ~has_marginals
            if any_of(is_gathered):
                of_free_run = labels - state.batch * nodes
                gold = tl.load(of_free_run + edge.place, is_gathered, -1)
                parent_gold = tl.load(of_free_run + edge.parent_place, is_gathered, -1)
                left = tl.where(parent_gold == parent_label[None, :], scale, 0.0)
                others += _sum_outer_products(left, (gold == label).to(left.dtype), plan.dot)

    parent_label, index = parent_label[:, None], parent_label[:, None] * SIZE + label
    inside = (parent_label < SIZE) & (label < SIZE)
    scores = load_scores(state, table, parent_label, label, products != 0, -INFINITY, plan.size)
    row_top = load_row_tops(state, table, parent_label, nodes > 0, plan.size)
    found = others + tl.where(products != 0, products * to_weights(state, scores, row_top), 0.0)
    tl.store(
        sums + target * SIZE * SIZE + index, _keep_allowed(found, allowed, index, inside), inside
    )


@triton.jit
def _distant_pairs_of(
    state, marginals, grad_values, divisor, place, table, parent_label, label, plan: tl.constexpr
):
    run, edge, scale = _load_user(state, grad_values, divisor, place, table, plan)
    has_marginals = (scale != 0) & is_walked(state, run)
    shift = tl.load(state.shifts + edge.place, has_marginals, 0)
    gaps = load_beliefs(state, edge, label, has_marginals, plan.size) - shift
    pairs = distant_pairs(state, marginals, edge, parent_label, label, gaps, plan.size)
    return tl.where(has_marginals, pairs * scale, 0.0)


@triton.jit
def _add_rows(parts, result, length, width, plan: tl.constexpr):
    first_column = tl.program_id(0).to(tl.int64) * plan.labels
    if parts is not None:  # noqa: SIM102  Only this test is settled at compile time.
        if first_column < width:
            column = first_column + tl.arange(0, plan.labels)
            total = tl.zeros((plan.rows, plan.labels), result.dtype.element_ty)
            for first in range(0, length, plan.rows * width):
                index = first + tl.arange(0, plan.rows)[:, None] * width + column
                total += tl.load(parts + index, (index < length) & (column < width), 0)
            tl.store(result + column, tl.sum(total, 0), column < width)


@Kernel
def add_parts(
    table_parts,
    start_parts,
    end_parts,
    of_tables,
    of_start,
    of_end,
    table_length: tl.int64,
    table_width: tl.int64,
    start_length: tl.int64,
    start_width: tl.int64,
    end_length: tl.int64,
    end_width: tl.int64,
    plan: tl.constexpr,
):
    """Each gradient is the sum of the rows that the other kernels' programs left for it."""
    _add_rows(table_parts, of_tables, table_length, table_width, plan)
    _add_rows(start_parts, of_start, start_length, start_width, plan)
    _add_rows(end_parts, of_end, end_length, end_width, plan)
