"""ConvLSTM layers of published models on the CPU, beside every peer."""

from collections.abc import Iterator
from functools import partial

from bench.convlstm.case import MODES
from bench.convlstm.workloads import PUBLISHED, strongest_peers, workload
from bench.registry import Settings, Suite, Workload
from bench.tables import Subsets, speed_tables

# A 1x1 kernel has no multiplications for Winograd's method to save.
SUBSETS: Subsets = {"k >= 3": lambda result: PUBLISHED[result.name].kernel >= 3}


def workloads(settings: Settings) -> Iterator[Workload]:
    for mode in MODES:
        for name, case in PUBLISHED.items():
            yield workload(name, case, mode, strongest_peers(case, mode))


SUITE = Suite(workloads, tables=partial(speed_tables, subsets=SUBSETS))
