"""What each further thread gains, up to the machine's cores."""

import os
from collections.abc import Iterator, Sequence
from functools import partial

from bench.convlstm import ours
from bench.convlstm.case import MODES
from bench.convlstm.workloads import PUBLISHED
from bench.registry import Settings, Suite, Workload
from bench.report import OURS, Result
from bench.tables import Columns, format_ratio, format_seconds, side_by_side

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
THREADS = (*(2**power for power in range((CORES - 1).bit_length())), CORES)


def workloads(settings: Settings) -> Iterator[Workload]:
    for mode in MODES:
        for name, case in PUBLISHED.items():
            yield Workload(name, mode, {OURS: partial(ours.build, case, mode)}, case.describe())


def tables(results: Sequence[Result], columns: Columns) -> str:
    """The time at the first thread count, and the gain over that at the others."""
    firsts = {(result.name, result.mode): result for result in reversed(results)}

    def time_or_gain(result: Result) -> str:
        first = firsts[result.name, result.mode]
        if result is first:
            return format_seconds(result.seconds[OURS])
        return format_ratio(first.seconds[OURS] / result.seconds[OURS])

    return side_by_side(results, time_or_gain)


SUITE = Suite(workloads, threads=THREADS, seconds=0.5, tables=tables)
