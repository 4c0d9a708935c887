"""Time and memory at ten times the batch, the length and the map's area."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter

from bench.convlstm import ours
from bench.convlstm.case import MODES, Case
from bench.registry import Settings, Suite, Workload
from bench.report import OURS, Result
from bench.tables import (
    Columns,
    format_bytes,
    format_seconds,
    group_by,
    markdown_table,
)

BASE = Case(2, 10, 16, 32, (32, 32), 3)
CASES = {
    "base": BASE,
    "batch": replace(BASE, batch=10 * BASE.batch),
    "steps": replace(BASE, steps=10 * BASE.steps),
    "area": replace(BASE, size=(80, 128)),
}


def workloads(settings: Settings) -> Iterator[Workload]:
    for mode in MODES:
        for name, case in CASES.items():
            yield Workload(name, mode, {OURS: partial(ours.build, case, mode)}, case.describe())


def tables(results: Sequence[Result], columns: Columns) -> str:
    rows = []
    for (mode, threads), group in group_by(results, attrgetter("mode", "threads")).items():
        base = next((result for result in group if result.name == "base"), None)
        for result in group:
            seconds, peak = result.seconds[OURS], result.peak_bytes[OURS]
            row = {"Mode": mode, "Threads": str(threads), "Workload": result.name}
            row |= {"Shape": result.shape, "Time": format_seconds(seconds)}
            row |= {"Memory": format_bytes(peak)}
            if base is not None and result is not base:
                row["Time"] += f" ({seconds / base.seconds[OURS]:.1f}x)"
                row["Memory"] += f" ({peak / base.peak_bytes[OURS]:.1f}x)"
            rows.append(row)
    return markdown_table(rows)


SUITE = Suite(workloads, threads=(2,), seconds=0.5, measures=("time", "memory"), tables=tables)
