# mypy: allow-untyped-defs, allow-incomplete-defs
"""The kernel that picks labels from the roots down: the best ones, or random ones."""

import triton
import triton.language as tl

from fastconvlstm.ops.crf.triton.messages import load_beliefs, load_scores, to_weights
from fastconvlstm.ops.crf.triton.state import INFINITY, edge_at, open_state, tree_of
from fastconvlstm.ops.gpu.launch import Kernel


@triton.jit
def _draw(weights, noise, label):
    """The first label whose cumulative probability exceeds `noise`.

    If rounding leaves them all short of it, the last possible label is drawn.
    """
    cumulative = tl.cumsum(weights, 1)
    is_past = (cumulative > noise * tl.sum(weights, 1, keep_dims=True)) & (weights > 0)
    last_possible = tl.max(tl.where(weights > 0, label, 0), 1, keep_dims=True)
    return tl.min(tl.where(is_past, label, last_possible), 1, keep_dims=True)


@Kernel
def backtrack(
    saved,
    transitions,
    noise,
    chosen,
    batch: tl.int32,
    nodes: tl.int32,
    runs: tl.int32,
    trees: tl.int32,
    tables: tl.int32,
    draws: tl.int32,
    plan: tl.constexpr,
):
    """A program for each draw of each sample. It reads one row of each edge's table again."""
    state = open_state(saved, transitions, batch, nodes, runs, trees, tables, plan.size)
    program = tl.program_id(0).to(tl.int64)
    sample, label = program // draws, tl.arange(0, plan.labels)[None, :]
    row = tl.arange(0, plan.rows)[:, None]
    if (tl.abs(tl.load(state.results + sample)) < INFINITY) == 0:
        for first in range(0, state.nodes, plan.rows):
            tl.store(chosen + program * nodes + first + row, -1, first + row < nodes)
        return

    tree, from_place = tree_of(state, sample), (program - sample) * nodes
    bounds = state.level_bounds + tree * (nodes + 1)
    for depth in range(tl.load(state.heights + tree)):
        end = tl.load(bounds + depth + 1)
        for first in range(tl.load(bounds + depth), end, plan.rows):
            inside = first + row < end
            edge = edge_at(state, sample, first + row, inside, plan.shared_table)
            is_present = edge.is_linked | edge.is_root
            scores = load_beliefs(state, edge, label, is_present, plan.size)
            scores -= tl.load(state.shifts + edge.place, is_present, 0)
            above = tl.load(chosen + from_place + edge.parent_place, edge.is_linked, 0)
            scores += load_scores(state, edge.table, above, label, edge.is_linked, 0, plan.size)
            best = tl.max(scores, 1, keep_dims=True)
            if noise is None:
                picked = tl.min(tl.where(scores == best, label, plan.size - 1), 1, keep_dims=True)
            else:
                uniform = tl.load(noise + from_place + edge.place, inside, 0)
                picked = _draw(to_weights(state, scores, best), uniform, label)
            tl.store(chosen + from_place + edge.place, tl.where(is_present, picked, -1), inside)
        tl.debug_barrier()
