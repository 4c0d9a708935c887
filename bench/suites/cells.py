"""A cell called in a loop, inside and outside `cached_weights()`, beside the layer."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from bench.convlstm import ours
from bench.convlstm.case import MODES, Case
from bench.convlstm.workloads import workload
from bench.registry import Settings, Suite, Workload
from bench.report import OURS
from bench.tables import Columns, speed_up_of

LAYER, OUTSIDE = "layer", f"{OURS} outside the scope"
LAYERS = {
    "stream": Case(1, 10, 64, 64, (45, 60), 3),
    "deep": Case(1, 10, 128, 128, (14, 14), 3),
    "digits": Case(2, 10, 64, 64, (16, 16), 5),
    "small": Case(4, 10, 3, 16, (32, 32), 3),
    "tiny": Case(1, 14, 148, 60, (5, 7), 3),
    "gru": Case(1, 10, 64, 64, (32, 32), 3, cell="GRU"),
}


def workloads(settings: Settings) -> Iterator[Workload]:
    for mode in MODES:
        for name, layer in LAYERS.items():
            cell = replace(layer, interface="cell")
            outside = {OUTSIDE: partial(ours.build, cell, mode)}
            inside = workload(name, replace(cell, caches_weights=True), mode, outside)
            yield replace(inside, baselines={LAYER: partial(ours.build, layer, mode)})


COLUMNS: Columns = {
    "Of the layer's speed": lambda result: f"{1 / result.cost_over(LAYER):.2f}",
    "Speed-up outside the scope": speed_up_of(OUTSIDE),
}
SUITE = Suite(workloads, seconds=0.5, columns=COLUMNS)
