"""Peak memory on long sequences, beside the plain loop."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from bench.convlstm import ours
from bench.convlstm.case import INFERENCE, TRAINING, Case
from bench.convlstm.workloads import PUBLISHED, workload
from bench.registry import Settings, Suite, Workload
from bench.report import OURS, Result
from bench.tables import Columns, format_bytes, markdown_table

RECOMPUTING = f"{OURS} with recompute"
TRAINED = {
    "radar": replace(PUBLISHED["radar"], steps=40),
    "digits": replace(PUBLISHED["digits"], steps=40),
    "small": replace(PUBLISHED["small"], steps=200),
}
LAST_STATE_ONLY = Case(4, 40, 8, 32, (32, 32), 3, options={"return_sequences": False})


def workloads(settings: Settings) -> Iterator[Workload]:
    def beside_eager(full: Workload) -> Workload:
        return full.without(lambda peer: True)  # The others keep the same tensors, or more.

    for name, case in TRAINED.items():
        recompute = partial(ours.build, replace(case, options={"recompute": True}), TRAINING)
        yield beside_eager(workload(name, case, TRAINING, {RECOMPUTING: recompute}))
    for steps in (40, 400):
        case = replace(LAST_STATE_ONLY, steps=steps)
        yield beside_eager(workload(f"last-state-{steps}", case, INFERENCE))


def tables(results: Sequence[Result], columns: Columns) -> str:
    rows = []
    for result in results:
        plain = result.peak_bytes["eager"]
        row = {"Workload": result.name, "Mode": result.mode, "Shape": result.shape}
        row["Plain loop"] = format_bytes(plain)
        for heading, name in {"Default": OURS, "`recompute=True`": RECOMPUTING}.items():
            if name in result.peak_bytes:
                peak = result.peak_bytes[name]
                row[heading] = f"{format_bytes(peak)} ({peak / plain:.2f})"
        rows.append(row)
    return markdown_table(rows)


SUITE = Suite(workloads, threads=(2,), measures=("memory",), tables=tables)
