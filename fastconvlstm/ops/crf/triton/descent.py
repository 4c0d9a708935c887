# mypy: allow-untyped-defs, allow-incomplete-defs
"""The kernels from the roots to the leaves, which retrace the order of the way up."""

import triton
import triton.language as tl

from fastconvlstm.ops.crf.triton.common import (
    ABSENT,
    INFINITY,
    ROOT,
    kernel,
    load_fresh,
    load_rows,
    nan,
    pair_scores,
)


@triton.jit
def _pair_marginals(gaps, above):
    weights = tl.exp(gaps)
    return weights * (above / tl.maximum(tl.sum(weights, 2), 1.0))[:, :, None]


@triton.jit
def _parent_marginals(marginals, parent_place, linked, parent_label, SIZE: tl.constexpr):
    exists = linked[:, None] & (parent_label < SIZE)[None, :]
    return load_fresh(marginals + parent_place[:, None] * SIZE + parent_label, exists, 0.0)


@triton.jit
def _previous_group(links, queue, group_starts, first, end, nodes, NODES: tl.constexpr):
    """The nodes that `upward` took together just before position `end` of its queue.

    Indices are checked again, because a caller of the backward op may pass any saved tensor.
    """
    begin = tl.minimum(tl.maximum(tl.load(group_starts + first + end - 1), 0), end - 1)
    position = begin + tl.arange(0, NODES)
    node = tl.load(queue + first + position, position < end, -1)
    active = (node >= 0) & (node < nodes)
    parent = tl.load(links + first + node, active, ROOT)
    return begin, first + node, first + parent, active, (parent >= 0) & (parent < nodes)


@kernel
def downward(
    transitions,
    beliefs,
    links,
    queue,
    group_starts,
    totals,
    grad_values,
    marginals,
    batch,
    nodes,
    tables,
    SIZE: tl.constexpr,
    LABELS: tl.constexpr,
    PARENT_LABELS: tl.constexpr,
    NODES: tl.constexpr,
):
    """Each run's marginals, times its entry of `grad_values`, which a clamped run negates."""
    run = tl.program_id(0).to(tl.int64)
    first, sample = run * nodes, run % batch
    # The last variant's total is -inf whenever the sample or its labels are impossible.
    total = tl.load(totals + tl.num_programs(0) - batch + sample)
    scale = tl.where(run < batch, 1.0, -1.0).to(tl.float64)
    if grad_values is not None:
        scale *= tl.load(grad_values + sample)
    scale = tl.where(total == -INFINITY, 0.0, scale)
    scale = tl.where(tl.load(totals + sample) < INFINITY, scale, nan())
    scale = scale.to(marginals.dtype.element_ty)

    label = tl.arange(0, LABELS)[None, :]
    end = tl.zeros_like(run) + nodes
    while end > 0:
        end, place, parent_place, active, linked = _previous_group(
            links, queue, group_starts, first, end, nodes, NODES
        )
        belief = load_rows(beliefs, place, active, -INFINITY, SIZE, LABELS)
        shares = tl.zeros((NODES, LABELS), scale.dtype)
        for offset in range(0, SIZE, PARENT_LABELS):
            parent_label = offset + tl.arange(0, PARENT_LABELS)
            above = _parent_marginals(marginals, parent_place, linked, parent_label, SIZE)
            above = tl.where(linked[:, None] | (parent_label != 0)[None, :], above, 1.0)
            gaps, _ = pair_scores(
                transitions, place % tables, linked, parent_label, belief, SIZE, LABELS
            )
            shares += tl.sum(_pair_marginals(gaps, above), 1)
        # Normalising each node afresh stops rounding from building up along a deep tree.
        whole = tl.sum(shares, 1)[:, None]
        marginal = tl.minimum(shares / tl.where(whole == 0, 1.0, whole), 1.0) * scale
        present = tl.load(links + place, active, ABSENT) != ABSENT
        marginal = tl.where(present[:, None], marginal, 0.0)
        tl.store(
            marginals + place[:, None] * SIZE + label, marginal, active[:, None] & (label < SIZE)
        )
        tl.debug_barrier()


@kernel
def sum_pairs(
    transitions,
    beliefs,
    links,
    marginals,
    sums,
    nodes,
    places,
    tables,
    splits,
    SIZE: tl.constexpr,
    LABELS: tl.constexpr,
    PARENT_LABELS: tl.constexpr,
    NODES: tl.constexpr,
):
    """Sums the marginals of pairs over one split of the edges that use a table, without atomics."""
    program = tl.program_id(0).to(tl.int64)
    table, split = program % tables, program // tables
    parent_label = tl.program_id(1) * PARENT_LABELS + tl.arange(0, PARENT_LABELS)
    total = tl.zeros((NODES, PARENT_LABELS, LABELS), sums.dtype.element_ty)
    user = split * NODES
    while user * tables < places:
        place = (user + tl.arange(0, NODES)) * tables + table
        link = tl.load(links + place, place < places, ABSENT)
        linked = (link >= 0) & (link < nodes)
        belief = load_rows(beliefs, place, linked, -INFINITY, SIZE, LABELS)
        gaps, _ = pair_scores(
            transitions, table + tl.zeros_like(place), linked, parent_label, belief, SIZE, LABELS
        )
        above = _parent_marginals(
            marginals, place - place % nodes + link, linked, parent_label, SIZE
        )
        total += _pair_marginals(gaps, above)
        user += splits * NODES
    row, label = parent_label[:, None], tl.arange(0, LABELS)[None, :]
    inside = (row < SIZE) & (label < SIZE)
    tl.store(sums + (program * SIZE + row) * SIZE + label, tl.sum(total, 0), inside)


@kernel
def backtrack(
    transitions,
    beliefs,
    links,
    queue,
    group_starts,
    totals,
    chosen,
    nodes,
    tables,
    SIZE: tl.constexpr,
    LABELS: tl.constexpr,
    NODES: tl.constexpr,
):
    """Searches one row of each edge's table again. `chosen` starts out as -1."""
    run = tl.program_id(0).to(tl.int64)
    first = run * nodes
    end = tl.where(tl.abs(tl.load(totals + run)) < INFINITY, nodes, 0).to(tl.int64)
    while end > 0:
        end, place, parent_place, active, linked = _previous_group(
            links, queue, group_starts, first, end, nodes, NODES
        )
        above = load_fresh(chosen + parent_place, linked, 0)
        row = place % tables * SIZE + tl.maximum(above, 0)
        scores = load_rows(beliefs, place, active, -INFINITY, SIZE, LABELS)
        scores += load_rows(transitions, row, linked, 0.0, SIZE, LABELS)
        best = tl.minimum(tl.argmax(scores, 1, tie_break_left=True), SIZE - 1)
        tl.store(chosen + place, best, tl.load(links + place, active, ABSENT) != ABSENT)
        tl.debug_barrier()
