"""Copies runs into bench/results, and redraws the docs' tables and the chart from what is there.

A page asks for a report with the lines `<!-- bench cpu-convlstm -->` and `<!-- /bench -->`.
"""

import argparse
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from bench.registry import load_suite, render
from bench.report import ROOT, Report

CHART = Path("docs/speed-ups.svg")
SLOT = re.compile(r"(<!-- bench (\S+) -->\n).*?(<!-- /bench -->)", re.DOTALL)


def fill_slots(page: str, reports: Mapping[str, Report]) -> str:
    def fill(slot: re.Match[str]) -> str:
        opening, name, closing = slot.groups()
        text = render(reports[name]) if name in reports else "Not measured."
        return f"{opening}\n{text}\n\n{closing}"

    return SLOT.sub(fill, page)


def publish(runs: Iterable[Path], root: Path = ROOT) -> None:
    published = root / "bench" / "results"
    for run in runs:
        for path in run.glob("*.json"):
            Report.load(path).save(published)
    reports = {path.stem: Report.load(path) for path in sorted(published.glob("*.json"))}
    for path in [*root.glob("*.md"), *root.glob("docs/*.md")]:
        page = path.read_text(encoding="utf-8")
        if (filled := fill_slots(page, reports)) != page:
            path.write_text(filled, encoding="utf-8")
            print(f"Updated {path.relative_to(root)}")
    charted = {
        title: report
        for report in reports.values()
        if report.device == "cpu" and (title := load_suite(report.suite).chart_title)
    }
    if charted:
        from bench.chart import draw_chart  # Nothing else needs matplotlib.

        draw_chart(charted, root / CHART)
        print(f"Updated {CHART}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.publish", description=__doc__)
    parser.add_argument("runs", nargs="*", type=Path, help="folders that `python -m bench` saved")
    runs = parser.parse_args().runs
    for run in runs:
        if not any(run.glob("*.json")):
            parser.error(f"runs: expected a folder of saved reports, got {run}")
    publish(runs)


if __name__ == "__main__":
    main()
