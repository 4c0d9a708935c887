# mypy: allow-untyped-defs, allow-incomplete-defs
"""The kernels from the leaves to the roots, which also find the order of the nodes."""

import triton.language as tl

from fastconvlstm.ops.crf.problem import UNKNOWN_LABEL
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

UNKNOWN = tl.constexpr(UNKNOWN_LABEL)


@kernel
def prepare(
    emissions,
    start,
    parents,
    mask,
    num_labels,
    labels,
    beliefs,
    links,
    waiting,
    fault,
    batch,
    nodes,
    places,
    OWN_TREES: tl.constexpr,
    START_PER_NODE: tl.constexpr,
    SIZE: tl.constexpr,
    LABELS: tl.constexpr,
    NODES: tl.constexpr,
):
    """Checks each place, counts its children, and starts its belief from its own scores."""
    place = tl.program_id(0).to(tl.int64) * NODES + tl.arange(0, NODES)
    inside = place < places
    node, source = place % nodes, place % (batch.to(tl.int64) * nodes)
    present = inside
    if mask is not None:
        present &= tl.load(mask + source, inside, 0) != 0
    if OWN_TREES:
        parent = tl.load(parents + source, present, -1)
    else:
        parent = tl.load(parents + node, inside, -1)
    wrong = (parent < -1) | (parent >= nodes)
    has_parent = (parent >= 0) & ~wrong
    linked = present & has_parent
    if mask is not None:
        linked &= tl.load(mask + source - node + parent, linked, 0) != 0

    label = tl.arange(0, LABELS)[None, :]
    count = tl.full((NODES,), SIZE, tl.int64)
    if num_labels is not None:
        count = tl.load(num_labels + node, inside, SIZE)
        wrong |= (count < 1) | (count > SIZE)
    allowed = present[:, None] & (label < SIZE) & (label < count[:, None])
    if labels is not None:
        given = tl.load(labels + source, present, UNKNOWN)
        wrong |= (given != UNKNOWN) & ((given < 0) | (given >= count))
        free = (place == source) | (given == UNKNOWN)
        allowed &= free[:, None] | (label == given[:, None])

    belief = tl.load(emissions + source[:, None] * SIZE + label, allowed, -INFINITY).to(tl.float64)
    if start is not None:
        row = node * SIZE if START_PER_NODE else tl.zeros_like(node)
        belief += tl.load(start + row[:, None] + label, allowed & ~linked[:, None], 0.0)
    belief = tl.where(wrong[:, None], INFINITY, belief)
    tl.store(beliefs + place[:, None] * SIZE + label, belief, inside[:, None] & (label < SIZE))
    tl.store(links + place, tl.where(linked, parent, tl.where(present, ROOT, ABSENT)), inside)
    tl.atomic_add(waiting + place - node + parent, 1, has_parent, sem="relaxed")
    tl.store(fault + tl.zeros_like(place), 1, wrong)


@kernel
def upward(
    transitions,
    parents,
    beliefs,
    links,
    waiting,
    queue,
    group_starts,
    totals,
    fault,
    batch,
    nodes,
    tables,
    SUMS: tl.constexpr,
    OWN_TREES: tl.constexpr,
    SIZE: tl.constexpr,
    LABELS: tl.constexpr,
    PARENT_LABELS: tl.constexpr,
    NODES: tl.constexpr,
):
    """Kahn's algorithm: a node joins the queue when its last child has sent it a message.

    Absent nodes take their turn too, so that a cycle in a shared tree shows whatever the mask.
    """
    run = tl.program_id(0).to(tl.int64)
    first, lane = run * nodes, tl.arange(0, NODES)
    if OWN_TREES:
        parents += run % batch * nodes
    head = tl.zeros_like(run)
    tail = tl.zeros_like(run)
    scanned = tl.zeros_like(run)
    while scanned < nodes:
        leaf = tl.load(waiting + first + scanned + lane, scanned + lane < nodes, 1) == 0
        tl.store(queue + first + tail + tl.cumsum(leaf.to(tl.int32), 0) - 1, scanned + lane, leaf)
        tail += tl.sum(leaf.to(tl.int32), 0)
        scanned += NODES
    tl.debug_barrier()

    total = tl.zeros((NODES,), tl.float64)
    while head < tail:
        active = head + lane < tail
        node = load_fresh(queue + first + head + lane, active, 0)
        tl.store(group_starts + first + head + lane, head, active)
        head = tl.minimum(head + NODES, tail)
        place = first + node
        link = tl.load(links + place, active, ABSENT)
        belief = load_rows(beliefs, place, link != ABSENT, -INFINITY, SIZE, LABELS)
        for offset in range(0, SIZE, PARENT_LABELS):
            parent_label = offset + tl.arange(0, PARENT_LABELS)
            gaps, message = pair_scores(
                transitions, place % tables, link >= 0, parent_label, belief, SIZE, LABELS
            )
            if SUMS:
                message += tl.log(tl.maximum(tl.sum(tl.exp(gaps), 2), 1.0))
            target = beliefs + (first + link)[:, None] * SIZE + parent_label
            sends = (link >= 0)[:, None] & (parent_label < SIZE)[None, :]
            tl.atomic_add(target, message, sends, sem="relaxed")
            ends = (link == ROOT)[:, None] & (parent_label == 0)[None, :]
            total += tl.sum(tl.where(ends, message, 0.0), 1)

        parent = tl.load(parents + node, (link != ABSENT) if OWN_TREES else active, -1)
        has_parent = (parent >= 0) & (parent < nodes)
        left = tl.atomic_add(waiting + first + parent, -1, has_parent, sem="relaxed")
        ready = has_parent & (left == 1)
        tl.store(queue + first + tail + tl.cumsum(ready.to(tl.int32), 0) - 1, parent, ready)
        tail += tl.sum(ready.to(tl.int32), 0)
        tl.debug_barrier()

    result = tl.sum(total, 0)
    tl.store(totals + run, tl.where((tail == nodes) & (result < INFINITY), result, nan()))
    tl.store(fault, 1, tail != nodes)
    # A cycle leaves nodes out. Any order will do for the way down to fill them with NaN.
    scanned = tl.where(tail != nodes, 0, nodes).to(tl.int64)
    while scanned < nodes:
        tl.store(queue + first + scanned + lane, scanned + lane, scanned + lane < nodes)
        tl.store(group_starts + first + scanned + lane, scanned, scanned + lane < nodes)
        scanned += NODES


@kernel
def finish(totals, values, batch, HAS_LABELS: tl.constexpr, SAMPLES: tl.constexpr):
    sample = tl.program_id(0).to(tl.int64) * SAMPLES + tl.arange(0, SAMPLES)
    value = tl.load(totals + sample, sample < batch, 0.0)
    if HAS_LABELS:
        gold = tl.load(totals + batch + sample, sample < batch, 0.0)
        loss = tl.where(value == -INFINITY, INFINITY, value - gold)
        value = tl.where(loss < 0, 0.0, loss)  # Rounding must not make it negative.
    tl.store(values + sample, value, sample < batch)
