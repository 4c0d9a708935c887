"""One ConvLSTM on real values and with trained weights, beside every peer and beside unit noise."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from bench.convlstm import ours
from bench.convlstm.case import MODES, Case
from bench.convlstm.values import VALUES
from bench.convlstm.workloads import strongest_peers, workload
from bench.registry import Settings, Suite, Workload
from bench.tables import Columns, format_ratio

NOISE = "noise"
BASE = Case(2, 5, 8, 64, (48, 48), 3)
CASES = {values: replace(BASE, values=values) for values in VALUES} | {
    "trained weights": replace(BASE, is_trained=True),
    "trained weights, rain": replace(BASE, is_trained=True, values="rain"),
}


def workloads(settings: Settings) -> Iterator[Workload]:
    for mode in MODES:
        for name, case in CASES.items():
            beside_peers = workload(name, case, mode, strongest_peers(case, mode))
            yield replace(beside_peers, baselines={NOISE: partial(ours.build, BASE, mode)})


COLUMNS: Columns = {"Time over noise's": lambda result: format_ratio(result.cost_over(NOISE))}
SUITE = Suite(workloads, seconds=0.5, columns=COLUMNS)
