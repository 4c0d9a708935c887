# mypy: allow-untyped-defs, allow-incomplete-defs
"""The kernel that ends the way up, with each sample's log-partition, best score or loss."""

import triton
import triton.language as tl

from fastconvlstm.ops.crf.triton.faults import NO_FAULT, report_fault
from fastconvlstm.ops.crf.triton.state import (
    ABSENT,
    INFINITY,
    NO_WALKER,
    ROOT,
    is_walked,
    nan,
    open_state,
    sample_of,
    walker_of,
)
from fastconvlstm.ops.gpu.launch import Kernel


@triton.jit
def _total_of_run(state, run, BLOCK: tl.constexpr):
    """All that the run's nodes left out of their messages, and what its roots sent."""
    total = tl.zeros((BLOCK,), tl.float64)
    for first in range(0, tl.where(is_walked(state, run), state.nodes, 0), BLOCK):
        node = first + tl.arange(0, BLOCK)
        source, place = sample_of(state, run) * state.nodes + node, run * state.nodes + node
        link = tl.load(state.links + source, node < state.nodes, ABSENT)
        total += tl.load(state.shifts + place, link != ABSENT, 0)
        total += tl.load(state.root_totals + place, link == ROOT, 0)
    return tl.sum(total)


@Kernel
def find_totals(
    saved,
    transitions,
    values,
    record,
    batch: tl.int32,
    nodes: tl.int32,
    runs: tl.int32,
    trees: tl.int32,
    tables: tl.int32,
    divisor: tl.int32,
    plan: tl.constexpr,
):
    """A program for each sample. The last to finish reports any fault, and reduces the batch.

    `values` gets the results' sum over `divisor`, or each result if that is 0.
    """
    state = open_state(saved, transitions, batch, nodes, runs, trees, tables, plan.size)
    sample = tl.program_id(0).to(tl.int64)
    total = _total_of_run(state, sample, plan.block)
    result = total + tl.load(state.offsets + sample)
    is_valid = (result < INFINITY) & (tl.load(state.faults + 2 * sample) == NO_FAULT)
    if runs > batch:
        gold = tl.load(state.golds + sample) + _total_of_run(state, batch + sample, plan.block)
        result = tl.where(total == -INFINITY, INFINITY, total - gold)
        result = tl.where(result < 0, 0.0, result)  # Rounding must not make a loss negative.
    result = tl.where(is_valid & (walker_of(state, sample) != NO_WALKER), result, nan())
    tl.store(state.results + sample, result)
    if values is not None:
        tl.store(values + sample, result, divisor == 0)

    tl.debug_barrier()
    if tl.atomic_add(state.finished, 1, sem="acq_rel") == batch - 1:
        tl.debug_barrier()
        sums, codes = (
            tl.zeros((plan.block,), tl.float64),
            tl.full((plan.block,), NO_FAULT, tl.int64),
        )
        for first in range(0, batch, plan.block):
            each = first + tl.arange(0, plan.block)
            sums += tl.load(state.results + each, each < batch, 0)
            codes = tl.minimum(codes, tl.load(state.faults + 2 * each, each < batch, NO_FAULT))
        if values is not None:
            tl.store(values, tl.sum(sums) / tl.maximum(divisor, 1), divisor > 0)
        report_fault(state, record, tl.min(codes), plan.size)
