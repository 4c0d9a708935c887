# mypy: allow-untyped-defs, allow-incomplete-defs
"""The Triton kernels of the tree CRF. A program walks one sample's tree, many nodes at a time.

A *run* is a sample in one of up to two variants: free, or clamped to the given labels. A *place*
is a node of a run. Beliefs are sums of scores in float64, so they need no rescaling, and the order
in which children's atomic additions land does not show in a float32 result.
"""

import triton
import triton.language as tl

from fastconvlstm.ops.tree_crf.problem import UNKNOWN_LABEL

INFINITY = tl.constexpr(float("inf"))
UNKNOWN = tl.constexpr(UNKNOWN_LABEL)
# A link is a node's parent, or one of these.
ROOT, ABSENT = tl.constexpr(-1), tl.constexpr(-2)

# Triton would compile anew for each size that is 1 or a multiple of 16.
_kernel = triton.jit(do_not_specialize=["batch", "nodes", "places", "tables", "splits"])


@triton.jit
def _nan():
    # Not a global, since Triton checks that those still equal themselves.
    return tl.full((), 0x7FF8 << 48, tl.int64).to(tl.float64, bitcast=True)


@triton.jit
def _load_fresh(pointers, mask, other):
    """For what other threads of the program have written, before a barrier."""
    return tl.load(pointers, mask, other, cache_modifier=".cg")


@triton.jit
def _load_rows(array, place, active, other, SIZE: tl.constexpr, LABELS: tl.constexpr):
    label = tl.arange(0, LABELS)[None, :]
    return _load_fresh(
        array + place[:, None] * SIZE + label, active[:, None] & (label < SIZE), other
    )


@triton.jit
def _pair_scores(
    transitions, table, linked, parent_label, belief, SIZE: tl.constexpr, LABELS: tl.constexpr
):
    """Transition plus belief, as (gaps, tops): the largest gap of each parent's label is 0.

    A root sees a table of zeros. A top is +inf if it met NaN, and its gaps are then -inf.
    """
    label = tl.arange(0, LABELS)[None, None, :]
    rows = (table[:, None] * SIZE + parent_label[None, :]) * SIZE
    exists = linked[:, None, None] & (parent_label < SIZE)[None, :, None] & (label < SIZE)
    scores = tl.load(transitions + rows[:, :, None] + label, exists, 0.0)
    # Two floats carry the belief, since most cards are slow at float64.
    high = belief.to(scores.dtype)
    usable = tl.abs(high) < INFINITY
    low = (tl.where(usable, belief, 0.0) - tl.where(usable, high, 0.0)).to(scores.dtype)
    high = high[:, None, :]
    rough = scores + high
    top = tl.max(tl.where(rough < INFINITY, rough, INFINITY), 2)
    finite = tl.abs(top) < INFINITY
    shift = tl.where(finite, top, 0.0)[:, :, None]
    # Taking the shift from the larger term is exact, and so keeps all of the smaller.
    gaps = tl.where(tl.abs(scores) > tl.abs(high), scores - shift + high, high - shift + scores)
    gaps = tl.where(finite[:, :, None], gaps + low[:, None, :], -INFINITY)
    rest = tl.where(finite, tl.max(gaps, 2), 0.0)
    return gaps - rest[:, :, None], top.to(tl.float64) + rest.to(tl.float64)


@triton.jit
def _pair_marginals(gaps, above):
    weights = tl.exp(gaps)
    return weights * (above / tl.maximum(tl.sum(weights, 2), 1.0))[:, :, None]


@triton.jit
def _parent_marginals(marginals, parent_place, linked, parent_label, SIZE: tl.constexpr):
    exists = linked[:, None] & (parent_label < SIZE)[None, :]
    return _load_fresh(marginals + parent_place[:, None] * SIZE + parent_label, exists, 0.0)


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


@_kernel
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


@_kernel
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
        node = _load_fresh(queue + first + head + lane, active, 0)
        tl.store(group_starts + first + head + lane, head, active)
        head = tl.minimum(head + NODES, tail)
        place = first + node
        link = tl.load(links + place, active, ABSENT)
        belief = _load_rows(beliefs, place, link != ABSENT, -INFINITY, SIZE, LABELS)
        for offset in range(0, SIZE, PARENT_LABELS):
            parent_label = offset + tl.arange(0, PARENT_LABELS)
            gaps, message = _pair_scores(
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
    tl.store(totals + run, tl.where((tail == nodes) & (result < INFINITY), result, _nan()))
    tl.store(fault, 1, tail != nodes)
    # A cycle leaves nodes out. Any order will do for the way down to fill them with NaN.
    scanned = tl.where(tail != nodes, 0, nodes).to(tl.int64)
    while scanned < nodes:
        tl.store(queue + first + scanned + lane, scanned + lane, scanned + lane < nodes)
        tl.store(group_starts + first + scanned + lane, scanned, scanned + lane < nodes)
        scanned += NODES


@_kernel
def finish(totals, values, batch, HAS_LABELS: tl.constexpr, SAMPLES: tl.constexpr):
    sample = tl.program_id(0).to(tl.int64) * SAMPLES + tl.arange(0, SAMPLES)
    value = tl.load(totals + sample, sample < batch, 0.0)
    if HAS_LABELS:
        gold = tl.load(totals + batch + sample, sample < batch, 0.0)
        loss = tl.where(value == -INFINITY, INFINITY, value - gold)
        value = tl.where(loss < 0, 0.0, loss)  # Rounding must not make it negative.
    tl.store(values + sample, value, sample < batch)


@_kernel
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
    scale = tl.where(tl.load(totals + sample) < INFINITY, scale, _nan())
    scale = scale.to(marginals.dtype.element_ty)

    label = tl.arange(0, LABELS)[None, :]
    end = tl.zeros_like(run) + nodes
    while end > 0:
        end, place, parent_place, active, linked = _previous_group(
            links, queue, group_starts, first, end, nodes, NODES
        )
        belief = _load_rows(beliefs, place, active, -INFINITY, SIZE, LABELS)
        shares = tl.zeros((NODES, LABELS), scale.dtype)
        for offset in range(0, SIZE, PARENT_LABELS):
            parent_label = offset + tl.arange(0, PARENT_LABELS)
            above = _parent_marginals(marginals, parent_place, linked, parent_label, SIZE)
            above = tl.where(linked[:, None] | (parent_label != 0)[None, :], above, 1.0)
            gaps, _ = _pair_scores(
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


@_kernel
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
        belief = _load_rows(beliefs, place, linked, -INFINITY, SIZE, LABELS)
        gaps, _ = _pair_scores(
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


@_kernel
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
        above = _load_fresh(chosen + parent_place, linked, 0)
        row = place % tables * SIZE + tl.maximum(above, 0)
        scores = _load_rows(beliefs, place, active, -INFINITY, SIZE, LABELS)
        scores += _load_rows(transitions, row, linked, 0.0, SIZE, LABELS)
        best = tl.minimum(tl.argmax(scores, 1, tie_break_left=True), SIZE - 1)
        tl.store(chosen + place, best, tl.load(links + place, active, ABSENT) != ABSENT)
        tl.debug_barrier()
