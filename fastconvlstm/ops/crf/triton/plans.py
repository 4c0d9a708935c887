"""What each kernel is compiled for. No plan depends on the number of samples or of nodes.

The figures come from counting registers and latencies. None has been timed on a card.
"""

import functools
from typing import NamedTuple

from fastconvlstm.ops.crf.problem import Problem

MOST_LABELS_BY_WARP = 32
# A warp needs about a tenth of the time for a node that `pass_by_level` needs for a level, and a
# short walk is over before a second launch would pay.
LEAST_LEVEL_WIDTH, MOST_NODES_BY_WARP_ALONE = 16, 256
# Of a tile of float64 beliefs: 8 values for each thread of 4 warps.
TILE = 1024
# Of the terms of a product without tensor cores: 16 registers for each thread of 4 warps.
PRODUCT_BYTES = 8192
LEAST_DOT = 16  # The shortest side of a product on tensor cores.


class Plan(NamedTuple):
    """A kernel's plan leaves at its default whatever that kernel does not read."""

    size: int  # The number of labels.
    warps: int = 4
    rows: int = 1  # Nodes or runs in a tile.
    labels: int = 1  # Labels in a tile.
    chunk: int = 1  # Terms of a product that are summed at a time.
    block: int = 256  # Indices that are handled at a time.
    max_product: bool = False
    dot: bool = False  # Whether products go to tensor cores.
    shared_table: bool = False  # Whether all edges have the same table.
    one_table: bool = False  # Whether all samples have the same at one position of the order.
    by_source: bool = False  # Whether pair marginals are kept apart for each node of each sample.
    own_trees: bool = False
    reverse: bool = False
    stages: int = 1  # No loop is worth pipelining, and loads must not move across a wait.
    max_registers: int = 255  # Left to itself, ptxas spills to reach a lower count.


class Form(NamedTuple):
    """All about a problem that its plans depend on."""

    size: int
    itemsize: int
    table_axes: int
    parent_axes: int  # 0 for a chain.
    type_axes: int  # 0 without edge types.
    reverse: bool


_intern_form = functools.cache(Form)  # A look-up is quicker than a new named tuple.


def form_of(problem: Problem) -> Form:
    parents, types = problem.parents, problem.edge_types
    return _intern_form(
        problem.emissions.shape[2],
        problem.emissions.itemsize,
        problem.transitions.ndim,
        0 if parents is None else parents.ndim,
        0 if types is None else types.ndim,
        problem.reverse,
    )


class Plans(NamedTuple):
    prepare: Plan
    centre: Plan
    by_warp: Plan
    by_level: Plan
    totals: Plan
    nodes: Plan
    pairs_by_table: Plan
    pairs_by_source: Plan
    parts: Plan
    backtrack_by_warp: Plan
    backtrack: Plan


def _clamp(value: int, least: int, most: int) -> int:
    return min(max(value, least), most)


def _warps_for(values: int) -> int:
    return _clamp(values // 256, 1, 4)


def _plan_levels(form: Form, padded: int, base: Plan) -> Plan:
    one_table = form.table_axes == 2 or (
        form.table_axes == 3 and form.parent_axes < 2 and form.type_axes < 2
    )
    # Narrow tiles of labels spread a chain's one node over more programs.
    labels = min(padded, 16 if padded <= 64 else 32)
    plan = base._replace(labels=labels, one_table=one_table)
    if one_table and form.itemsize == 4 and not base.max_product and padded >= LEAST_DOT:
        return plan._replace(rows=LEAST_DOT, chunk=min(padded, 32), dot=True, max_registers=168)
    chunk = min(padded, 16)
    rows = _clamp(PRODUCT_BYTES // (form.itemsize * labels * chunk), 1, 32)
    return plan._replace(rows=rows, chunk=chunk, warps=_warps_for(rows * labels * chunk))


def _plan_pairs(form: Form, padded: int, base: Plan) -> Plan:
    labels = min(padded, 32)
    if base.by_source:  # Its edge has a free run and a clamped one.
        return base._replace(rows=2, labels=labels, warps=_warps_for(2 * labels**2))
    if form.itemsize == 4 and padded >= LEAST_DOT // 2:
        return base._replace(rows=LEAST_DOT, labels=max(labels, LEAST_DOT), dot=True)
    rows = _clamp(PRODUCT_BYTES // (form.itemsize * labels**2), 1, 64)
    return base._replace(rows=rows, labels=labels, warps=_warps_for(rows * labels**2))


@functools.cache
def plan_kernels(form: Form, max_product: bool) -> Plans:
    padded = 1 << (form.size - 1).bit_length()
    whole_rows = Plan(form.size, rows=_clamp(TILE // padded, 1, 128), labels=padded)
    on_edges = Plan(form.size, shared_table=form.table_axes == 2)
    walk = on_edges._replace(max_product=max_product)
    rows_of_edges = whole_rows._replace(shared_table=on_edges.shared_table)
    return Plans(
        prepare=whole_rows._replace(own_trees=form.parent_axes == 2, reverse=form.reverse),
        centre=rows_of_edges,
        by_warp=walk._replace(warps=1),
        by_level=_plan_levels(form, padded, walk),
        totals=Plan(form.size),
        nodes=whole_rows,
        pairs_by_table=_plan_pairs(form, padded, on_edges),
        pairs_by_source=_plan_pairs(form, padded, on_edges._replace(by_source=True)),
        parts=Plan(0, rows=64, labels=32),
        backtrack_by_warp=rows_of_edges._replace(warps=1, rows=max(64 // padded, 1)),
        backtrack=rows_of_edges,
    )


class Walkers(NamedTuple):
    """The kernels that are launched to pass messages. If both are, each tree picks one."""

    by_warp: bool
    by_level: bool

    @property
    def least_level_width(self) -> int:
        if self.by_warp and self.by_level:
            return LEAST_LEVEL_WIDTH
        return 0 if self.by_level else 2**31 - 1

    def __str__(self) -> str:
        names = ["a warp for each sample"] * self.by_warp + ["level by level"] * self.by_level
        return ", or on wide trees ".join(names)


WARP_ALONE, LEVEL_ALONE, BOTH = Walkers(True, False), Walkers(False, True), Walkers(True, True)


def choose_walkers(form: Form, nodes: int) -> Walkers:
    if form.size > MOST_LABELS_BY_WARP:
        return LEVEL_ALONE
    return BOTH if form.parent_axes > 0 and nodes > MOST_NODES_BY_WARP_ALONE else WARP_ALONE
