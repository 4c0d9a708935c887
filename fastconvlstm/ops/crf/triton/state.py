# mypy: allow-untyped-defs, allow-incomplete-defs
"""The one buffer that a call's kernels share, and that the forward pass saves for the backward.

A *run* is a pass over one sample's tree. The first `batch` runs are free. A loss has as many again,
which are clamped to the gold labels. A *place* is a run's node, and a *source* a sample's.

The kernels find the buffer's parts themselves, since a view costs the host as much as a launch. A
caller of the backward op may pass any buffer, so whatever index is read from it is checked.
"""

from typing import NamedTuple

import triton
import triton.language as tl

INFINITY = tl.constexpr(float("inf"))
# A link is a node's parent, or one of these.
ROOT, ABSENT = tl.constexpr(-1), tl.constexpr(-2)
# Which kernels pass a tree's messages. None do if it has a cycle.
NO_WALKER, BY_WARP, BY_LEVEL = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


class State(NamedTuple):
    batch: tl.tensor
    nodes: tl.tensor
    runs: tl.tensor
    trees: tl.tensor  # 1 if the samples share their tree.
    tables: tl.tensor
    transitions: tl.tensor
    # By place and label.
    beliefs: tl.tensor  # The node's own scores plus its children's messages.
    sums: tl.tensor  # The message to each parent's label, before its logarithm. See messages.py.
    tops: tl.tensor  # The largest term of a sum that was found in log space.
    # By place.
    shifts: tl.tensor  # The largest belief, which is left out of the node's message.
    root_totals: tl.tensor  # What a root sends in place of a message.
    # By table and parent's label.
    row_tops: tl.tensor  # The row's largest transition score.
    # By source.
    links: tl.tensor
    table_indices: tl.tensor
    # By tree and position, roots first.
    order: tl.tensor
    depths: tl.tensor
    level_bounds: tl.tensor  # By depth, and one longer: the first position of each level.
    jumps: tl.tensor  # Working memory for the sort.
    # By tree.
    heights: tl.tensor
    walkers: tl.tensor
    # By sample.
    offsets: tl.tensor  # The sum of what was taken out of the nodes' own scores.
    golds: tl.tensor  # The part of the gold score that needs no run, less the offset.
    results: tl.tensor  # The log-partition or the best score, or the loss.
    leaves: tl.tensor  # The node of a chain that gets the end scores.
    has_unknown: tl.tensor  # Whether the clamped run is needed.
    faults: tl.tensor  # Two each: a code and the value at fault. See faults.py.
    finished: tl.tensor  # One counter for the whole call.


def count_words(batch: int, nodes: int, size: int, runs: int, tables: int, itemsize: int) -> int:
    """The 8-byte words that `open_state` lays out."""
    cells, sources = runs * nodes * size, batch * nodes
    wide = 2 * cells + 2 * runs * nodes + 2 * sources + 5 * batch
    other_bytes = (cells + tables * size) * itemsize + 4 * (5 * sources + 5 * batch + 1)
    return wide + (other_bytes + 7) // 8


@triton.jit
def open_state(saved, transitions, batch, nodes, runs, trees, tables, SIZE: tl.constexpr):
    batch, nodes, runs = batch.to(tl.int64), nodes.to(tl.int64), runs.to(tl.int64)
    places, sources = runs * nodes, batch * nodes
    beliefs = saved.to(tl.pointer_type(tl.float64))
    tops = beliefs + places * SIZE
    shifts = tops + places * SIZE
    root_totals = shifts + places
    offsets = root_totals + places
    golds = offsets + batch
    results = golds + batch
    faults = (results + batch).to(tl.pointer_type(tl.int64))
    jumps = faults + 2 * batch
    sums = (jumps + 2 * sources).to(saved.dtype)
    row_tops = sums + places * SIZE
    links = (row_tops + tables.to(tl.int64) * SIZE).to(tl.pointer_type(tl.int32))
    table_indices = links + sources
    order = table_indices + sources
    depths = order + sources
    level_bounds = depths + sources
    heights = level_bounds + sources + batch
    walkers = heights + batch
    leaves = walkers + batch
    has_unknown = leaves + batch
    finished = has_unknown + batch
    return State(
        *(batch, nodes, runs, trees, tables, transitions, beliefs, sums, tops, shifts, root_totals),
        *(row_tops, links, table_indices, order, depths, level_bounds, jumps, heights, walkers),
        *(offsets, golds, results, leaves, has_unknown, faults, finished),
    )


class Edge(NamedTuple):
    """A node of a run, with the way to its parent. Each field is a scalar or a column."""

    place: tl.tensor
    parent_place: tl.tensor
    table: tl.tensor
    is_linked: tl.tensor
    is_root: tl.tensor  # An absent node is neither.


@triton.jit
def clamp_index(index, count):
    return tl.minimum(index.to(tl.uint32), (count - 1).to(tl.uint32)).to(tl.int64)


@triton.jit
def sample_of(state, run):
    return tl.where(run < state.batch, run, run - state.batch)


@triton.jit
def tree_of(state, run):
    return tl.minimum(sample_of(state, run), state.trees - 1)


@triton.jit
def is_walked(state, run):
    """A clamped run is left out if its labels are all known, since their score was gathered."""
    is_clamped = (run >= state.batch) & (run < state.runs)
    has_unknown = tl.load(state.has_unknown + run - state.batch, is_clamped, 0)
    return (run < state.batch) | (has_unknown != 0)


@triton.jit
def walker_of(state, run):
    return tl.load(state.walkers + tree_of(state, run), is_walked(state, run), NO_WALKER)


@triton.jit
def load_edge(state, run, node, active, SHARED_TABLE: tl.constexpr):
    source, first = sample_of(state, run) * state.nodes + node, run * state.nodes
    link = tl.load(state.links + source, active, ABSENT)
    if SHARED_TABLE:
        table = tl.zeros_like(source)
    else:
        table = clamp_index(tl.load(state.table_indices + source, active, 0), state.tables)
    is_linked = link.to(tl.uint32) < state.nodes.to(tl.uint32)
    return Edge(first + node, first + link, table, is_linked, link == ROOT)


@triton.jit
def edge_at(state, run, position, active, SHARED_TABLE: tl.constexpr):
    """The edge of the node at a position of the run's order."""
    node = tl.load(state.order + tree_of(state, run) * state.nodes + position, active, 0)
    return load_edge(state, run, clamp_index(node, state.nodes), active, SHARED_TABLE)


@triton.jit
def any_of(flags):
    return tl.max(flags.to(tl.int32)) > 0


@triton.jit
def nan():
    # Not a global, since Triton checks that those still equal themselves.
    return tl.full((), 0x7FF8 << 48, tl.int64).to(tl.float64, bitcast=True)
