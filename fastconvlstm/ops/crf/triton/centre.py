# mypy: allow-untyped-defs, allow-incomplete-defs
"""The kernel that subtracts each node's largest score, so that it cannot swallow the messages.

If the rest of the tree rules that label out, it would swallow the node's other scores instead. So
in a sample with a huge score, such *dead* labels are first forbidden, as in csrc/crf/dead_labels.h.
"""

import triton
import triton.language as tl

from fastconvlstm.ops.crf.triton.messages import (
    as_shift,
    largest_in_rows,
    load_beliefs,
    load_row_tops,
    load_scores,
)
from fastconvlstm.ops.crf.triton.state import (
    INFINITY,
    any_of,
    edge_at,
    is_walked,
    load_edge,
    open_state,
)
from fastconvlstm.ops.gpu.launch import Kernel

HUGE = tl.constexpr(2.0**30)  # Beside a smaller score, float64 keeps the others to about 1e-7.
# A label that loses this much has a probability of exactly 0, even summed over all labellings.
# The second term is far above the rounding of a total.
DEAD_REGRET, DEAD_SHARE = tl.constexpr(1e5), tl.constexpr(1e-12)


@triton.jit
def _load_nodes(state, run, first, plan: tl.constexpr):
    """A tile of the run's nodes: their edges, whether they are present, and their scores."""
    node, label = first + tl.arange(0, plan.rows)[:, None], tl.arange(0, plan.labels)[None, :]
    edge = load_edge(state, run, node, node < state.nodes, plan.shared_table)
    is_present = edge.is_linked | edge.is_root
    return edge, is_present, load_beliefs(state, edge, label, is_present, plan.size)


@triton.jit
def _has_huge_score(state, sample, plan: tl.constexpr):
    label, is_huge = tl.arange(0, plan.labels)[None, :], tl.zeros((plan.rows, plan.labels), tl.int1)
    for first in range(0, state.nodes, plan.rows):
        edge, _, scores = _load_nodes(state, sample, first, plan)
        row_tops = load_row_tops(state, edge.table, label, edge.is_linked, plan.size)
        is_huge |= (scores > HUGE) | (row_tops > HUGE)
    return any_of(is_huge)


@triton.jit
def _load_terms(state, edge, first, own, plan: tl.constexpr):
    """A tile of the parent's labels: the best score of the subtree by pair, and their cells."""
    above, label = first + tl.arange(0, plan.rows)[:, None], tl.arange(0, plan.labels)[None, :]
    terms = own + load_scores(state, edge.table, above, label, edge.is_linked, 0, plan.size)
    cells = state.tops + edge.parent_place * plan.size + above
    return terms, cells, edge.is_linked & (above < plan.size)


@triton.jit
def _forbid_dead_labels(state, run, plan: tl.constexpr):
    """Max-product, a node at a time. Nothing is shifted, so moderate labellings are summed exactly.

    `state.tops` is free until the upward pass. Here it holds beliefs, and on the way down regrets:
    what the best labelling with a label loses to the best of all.
    """
    label = tl.arange(0, plan.labels)[None, :]
    for first_node in range(0, state.nodes, plan.rows):
        edges, are_present, scores = _load_nodes(state, run, first_node, plan)
        is_stored = are_present & (label < plan.size)
        tl.store(state.tops + edges.place * plan.size + label, scores, is_stored)
    tl.debug_barrier()

    for step in range(state.nodes):
        edge = edge_at(state, run, state.nodes - 1 - step, step >= 0, plan.shared_table)
        is_read = edge.is_linked & (label < plan.size)
        own = tl.load(state.tops + edge.place * plan.size + label, is_read, -INFINITY)
        for first in range(0, plan.size, plan.rows):
            terms, cells, is_sent = _load_terms(state, edge, first, own, plan)
            beliefs = tl.load(cells, is_sent, 0) + largest_in_rows(terms)
            tl.debug_barrier()  # Another warp may hold a copy of a value, and must have read it.
            tl.store(cells, beliefs, is_sent)
        tl.debug_barrier()

    limit = tl.zeros((1, 1), tl.float64)
    for position in range(state.nodes):
        edge = edge_at(state, run, position, position >= 0, plan.shared_table)
        cell = edge.place * plan.size + label
        is_read = (edge.is_linked | edge.is_root) & (label < plan.size)
        own = tl.load(state.tops + cell, is_read, -INFINITY)
        total = tl.where(edge.is_root, tl.abs(largest_in_rows(own)), 0.0)
        limit = tl.maximum(limit, total * DEAD_SHARE + DEAD_REGRET)
        regrets = tl.full((1, plan.labels), INFINITY, tl.float64)
        for first in range(0, plan.size, plan.rows):
            terms, cells, is_sent = _load_terms(state, edge, first, own, plan)
            before = tl.where(edge.is_root, 0.0, tl.load(cells, is_sent, INFINITY))
            losses = tl.where(
                terms > -INFINITY, before + (largest_in_rows(terms) - terms), INFINITY
            )
            regrets = tl.minimum(regrets, tl.min(losses, 0, keep_dims=True))
        # NaN and +inf must stay, to show in the result.
        is_dead = (regrets > limit) & (tl.load(state.beliefs + cell, is_read, 0) < INFINITY)
        tl.debug_barrier()
        tl.store(state.tops + cell, regrets, is_read)
        tl.store(state.beliefs + cell, -INFINITY, is_read & is_dead)
        tl.debug_barrier()


@triton.jit
def _centre_nodes(state, run, first, plan: tl.constexpr):
    """Returns each node's largest score."""
    edge, is_present, scores = _load_nodes(state, run, first, plan)
    label, largest = tl.arange(0, plan.labels)[None, :], largest_in_rows(scores)
    tl.debug_barrier()
    cell = edge.place * plan.size + label
    tl.store(state.beliefs + cell, scores - as_shift(largest), is_present & (label < plan.size))
    return tl.where(is_present, largest, 0.0)


@Kernel
def centre(
    saved,
    transitions,
    batch: tl.int32,
    nodes: tl.int32,
    runs: tl.int32,
    trees: tl.int32,
    tables: tl.int32,
    plan: tl.constexpr,
):
    """A program for each sample."""
    state = open_state(saved, transitions, batch, nodes, runs, trees, tables, plan.size)
    sample = tl.program_id(0).to(tl.int64)
    if _has_huge_score(state, sample, plan):
        for run in range(sample, state.runs, state.batch):
            if is_walked(state, run):
                _forbid_dead_labels(state, run, plan)

    # Once a node is clamped to one label, its largest score is its part of the gold score.
    offsets, golds = tl.zeros((plan.rows, 1), tl.float64), tl.zeros((plan.rows, 1), tl.float64)
    for first in range(0, state.nodes, plan.rows):
        offset = as_shift(_centre_nodes(state, sample, first, plan))
        offsets += offset
        if runs > batch:
            golds += _centre_nodes(state, batch + sample, first, plan) - offset
    gold = tl.load(state.golds + sample)
    tl.debug_barrier()
    tl.store(state.offsets + sample, tl.sum(offsets))
    tl.store(state.golds + sample, gold + tl.sum(golds))
