# mypy: allow-untyped-defs, allow-incomplete-defs
"""The first kernel of a call, and the only one that reads the caller's indices and emissions."""

import triton
import triton.language as tl

from fastconvlstm.ops.crf.problem import UNKNOWN_LABEL
from fastconvlstm.ops.crf.triton.faults import (
    BAD_COUNT,
    BAD_LABEL,
    BAD_PARENT,
    BAD_TYPE,
    CYCLE,
    NO_FAULT,
    first_fault,
    note_fault,
)
from fastconvlstm.ops.crf.triton.messages import as_shift, largest_in_rows, load_scores
from fastconvlstm.ops.crf.triton.order import (
    is_in_sample,
    load_parents,
    node_of_step,
    order_chain,
    order_tree,
)
from fastconvlstm.ops.crf.triton.state import (
    ABSENT,
    BY_LEVEL,
    BY_WARP,
    INFINITY,
    NO_WALKER,
    ROOT,
    any_of,
    open_state,
)
from fastconvlstm.ops.gpu.launch import Kernel

UNKNOWN = tl.constexpr(UNKNOWN_LABEL)


@triton.jit
def _larger(first, second):
    return tl.maximum(first, second)


@triton.jit
def _link_nodes(
    state, sample, parents, mask, num_labels, edge_types, labels, types_stride, plan: tl.constexpr
):
    """Checks each index, links each node to its parent, and gathers the gold transitions."""
    nodes, size = state.nodes, plan.size
    fault = tl.full((plan.block,), NO_FAULT, tl.int64), tl.zeros((plan.block,), tl.int64)
    gold, is_unknown = tl.zeros((plan.block,), tl.float64), tl.zeros((plan.block,), tl.int1)
    last_step = tl.full((), -1, tl.int64)
    for first in range(0, nodes, plan.block):
        step = first + tl.arange(0, plan.block).to(tl.int64)
        node, inside = node_of_step(state, step, plan.reverse), step < nodes
        source, is_present = sample * nodes + node, is_in_sample(state, mask, sample, node)
        if parents is None:
            previous = node_of_step(state, step - 1, plan.reverse)
            above = tl.where(is_in_sample(state, mask, sample, previous), step - 1, last_step)
            parent = node_of_step(state, tl.associative_scan(above, 0, _larger), plan.reverse)
            last_step = tl.max(tl.where(is_present, step, last_step))
        else:
            parent = load_parents(state, parents, mask if plan.own_trees else None, sample, node)
            is_wrong = (parent < -1) | (parent >= nodes)
            fault = note_fault(fault, BAD_PARENT, sample, node, parent, is_wrong)
        is_linked = is_present & is_in_sample(state, mask, sample, parent)
        link = tl.where(is_linked, parent, tl.where(is_present, ROOT, ABSENT))
        tl.store(state.links + source, link, inside)

        if edge_types is None:
            table = (source.to(tl.int32) % state.tables).to(tl.int64)
        else:
            table = tl.load(edge_types + sample * types_stride + node, is_linked, 0)
            is_wrong = (table < 0) | (table >= state.tables)
            fault = note_fault(fault, BAD_TYPE, sample, node, table, is_wrong)
            table = tl.where(is_wrong, 0, table)
        tl.store(state.table_indices + source, table, inside)

        count = tl.full((plan.block,), size, tl.int64)
        if num_labels is not None:
            count = tl.load(num_labels + node, inside, size)
            fault = note_fault(fault, BAD_COUNT, sample, node, count, (count < 1) | (count > size))
        if labels is not None:
            label = tl.load(labels + source, is_present, UNKNOWN)
            is_wrong = (label != UNKNOWN) & ((label < 0) | (label >= count))
            fault = note_fault(fault, BAD_LABEL, sample, node, label, is_wrong)
            is_unknown |= is_present & (label == UNKNOWN)
            parent_label = tl.load(labels + sample * nodes + parent, is_linked, UNKNOWN)
            is_known = (label >= 0) & (parent_label >= 0)
            gold += load_scores(state, table, parent_label, label, is_known, 0, plan.size)
    tl.store(state.leaves + sample, node_of_step(state, last_step, plan.reverse))
    return fault, tl.sum(gold), any_of(is_unknown)


@triton.jit
def _load_boundary_scores(scores, allowed, label, active):
    found = tl.load(scores + label, active, 0)
    if allowed is not None:
        found = tl.where(tl.load(allowed + label, active, 1) != 0, found, -INFINITY)
    return found


@triton.jit
def _choose_walker(state, tree, height, least_level_width):
    is_wide = height.to(tl.int64) * least_level_width <= state.nodes
    walker = tl.where(height == 0, NO_WALKER, tl.where(is_wide, BY_LEVEL, BY_WARP))
    tl.store(state.walkers + tree, walker)
    tl.store(state.heights + tree, height)


@triton.jit
def _find_row_tops(state, first_row, plan: tl.constexpr):
    row, label = first_row + tl.arange(0, plan.rows)[:, None], tl.arange(0, plan.labels)[None, :]
    inside = row < state.tables.to(tl.int64) * plan.size
    pointers = state.transitions + row * plan.size + label
    scores = tl.load(pointers, inside & (label < plan.size), -INFINITY)
    tl.store(state.row_tops + row, as_shift(largest_in_rows(scores)), inside)


@Kernel
def prepare(
    saved,
    transitions,
    emissions,
    start,
    end,
    parents,
    mask,
    num_labels,
    edge_types,
    allowed_start,
    allowed_end,
    labels,
    label_sets,
    batch: tl.int32,
    nodes: tl.int32,
    runs: tl.int32,
    trees: tl.int32,
    tables: tl.int32,
    start_stride: tl.int32,
    types_stride: tl.int32,
    least_level_width: tl.int32,
    plan: tl.constexpr,
):
    """A program for each sample, and after them one for each tile of the tables' rows.

    A tree whose levels have `least_level_width` nodes on average is left to `pass_by_level`.
    """
    state = open_state(saved, transitions, batch, nodes, runs, trees, tables, plan.size)
    sample = tl.program_id(0).to(tl.int64)
    if sample >= batch:
        _find_row_tops(state, (sample - batch) * plan.rows, plan)
        return
    tl.store(state.finished, 0, sample == 0)

    if plan.own_trees:
        parents += sample * nodes
    fault, gold, has_unknown = _link_nodes(
        state, sample, parents, mask, num_labels, edge_types, labels, types_stride, plan
    )
    if sample < trees:
        if parents is None:
            order_chain(state, plan.reverse, plan.block)
            height = nodes
        else:
            own_mask = mask if plan.own_trees else None
            height, on_cycle = order_tree(state, parents, own_mask, sample, plan.block)
            fault = note_fault(fault, CYCLE, sample, on_cycle, fault[1], on_cycle >= 0)
        _choose_walker(state, sample, height, least_level_width)
    code, value = first_fault(fault)
    tl.store(state.faults + 2 * sample, code)
    tl.store(state.faults + 2 * sample + 1, value)
    if label_sets is not None:
        has_unknown = nodes > 0
    tl.store(state.has_unknown + sample, has_unknown)
    tl.store(state.golds + sample, tl.where(has_unknown, 0.0, gold))
    tl.debug_barrier()

    label, leaf = tl.arange(0, plan.labels)[None, :], tl.load(state.leaves + sample)
    for first in range(0, state.nodes, plan.rows):
        node = first + tl.arange(0, plan.rows)[:, None]
        source = sample * nodes + node
        link = tl.load(state.links + source, node < nodes, ABSENT)
        is_present = link != ABSENT
        is_read = is_present & (label < plan.size)
        if num_labels is not None:
            is_read &= label < tl.load(num_labels + node, is_present, 0)
        scores = tl.load(emissions + source * plan.size + label, is_read, -INFINITY).to(tl.float64)
        column = label + tl.zeros_like(node)
        if start is not None:
            row = start + node * start_stride
            scores += _load_boundary_scores(row, allowed_start, column, is_read & (link == ROOT))
        if end is not None:
            scores += _load_boundary_scores(end, allowed_end, column, is_read & (node == leaf))
        cell, is_stored = source * plan.size + label, is_present & (label < plan.size)
        tl.store(state.beliefs + cell, scores, is_stored)
        if labels is not None or label_sets is not None:
            if labels is not None:
                given = tl.load(labels + source, is_present, UNKNOWN)
                is_gold = (given == UNKNOWN) | (given == label)
            else:
                is_gold = tl.load(label_sets + source * plan.size + label, is_read, 0) != 0
            clamped = state.beliefs + state.batch * nodes * plan.size
            tl.store(clamped + cell, tl.where(is_gold, scores, -INFINITY), is_stored)
