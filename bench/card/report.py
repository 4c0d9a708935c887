"""The page that sums up a folder's results. It is written again after each step."""

import re
from collections import Counter
from pathlib import Path

from bench.card.progress import REPORT_FILE, TILES_FILE, Outcome, Progress
from bench.registry import render
from bench.report import Report
from bench.tables import markdown_table


def _as_block(outcome: Outcome) -> str:
    text = f"{outcome.name}: {outcome.status}\n\n{outcome.detail}"
    fence = max(re.findall("`+", text), key=len, default="") + "```"
    return f"{fence}\n{text}\n{fence}"


def write_report(folder: Path) -> None:
    progress = Progress(folder)
    steps, tests = (progress.latest(kind).values() for kind in ("step", "test"))
    parts = [f"# {' '.join(progress.latest('machine'))}"]
    if steps:
        rows = [{"Step": x.name, "Outcome": x.status, "Time": f"{x.seconds:.0f} s"} for x in steps]
        parts.append(markdown_table(rows))
    if counts := Counter(test.status for test in tests):
        parts.append(
            f"Tests: {', '.join(f'{count} {status}' for status, count in counts.items())}."
        )
    for path in sorted(folder.glob("*.jsonl")):
        report = Report.load(path)
        parts += [f"## {report.suite}", render(report)]
    if (folder / TILES_FILE).exists():
        from bench import tune_gpu  # Nothing else here needs triton.

        parts += ["## Tiles", tune_gpu.render(tune_gpu.load(folder / TILES_FILE))]
    if failures := [outcome for outcome in (*steps, *tests) if outcome.has_failed]:
        parts += ["## Failures", *map(_as_block, failures)]
    (folder / REPORT_FILE).write_text("\n\n".join(parts) + "\n", encoding="utf-8")
