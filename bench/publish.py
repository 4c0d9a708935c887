"""Copies runs into bench/results, and redraws the docs' tables and the chart from what is there.

A page asks for a report with the lines `<!-- bench cpu-convlstm -->` and `<!-- /bench -->`, and for
the table of means with `<!-- bench headline -->`.
"""

import argparse
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from bench.registry import render
from bench.report import ROOT, Report
from bench.tables import (
    Row,
    describe_threads,
    format_ratio,
    group_by,
    markdown_table,
    mean_speed_up,
)

CHART = Path("docs/speed-ups.svg")
SLOT = re.compile(r"(<!-- bench (\S+) -->\n).*?(<!-- /bench -->)", re.DOTALL)
# The suites of the README's table, in its order, and those that also get a panel in its chart.
HEADLINES = {
    "convlstm": "ConvLSTM",
    "values": "ConvLSTM on real values",
    "convgru": "ConvGRU (PyTorch peers)",
    "conv": "Convolutions (PyTorch peers)",
    "models": "Whole models with `optimize` (eager peers)",
    "crf": "Tree CRF",
}
CHARTED = ("convlstm", "models", "crf")


def headline_table(reports: Mapping[str, Report]) -> str:
    """The mean speed-up over all the workloads of each of `reports`, which are by title."""
    hardware = " and ".join(dict.fromkeys(report.hardware for report in reports.values()))
    heading = f"Speed-up over the fastest peer, on {hardware}"
    rows: list[Row] = []
    for title, report in reports.items():
        for mode, results in group_by(report.results, lambda result: result.mode).items():
            row = {heading: f"{title}: {mode}"}
            for threads, group in group_by(results, lambda result: result.threads).items():
                row[describe_threads(threads)] = format_ratio(mean_speed_up(group))
            rows.append(row)
    return markdown_table(rows)


def fill_slots(page: str, texts: Mapping[str, str]) -> str:
    def fill(slot: re.Match[str]) -> str:
        opening, name, closing = slot.groups()
        return f"{opening}\n{texts.get(name, 'Not measured.')}\n\n{closing}"

    return SLOT.sub(fill, page)


def publish(new_reports: Iterable[Report], root: Path = ROOT) -> None:
    published = root / "bench" / "results"
    for report in new_reports:
        report.save(published)
    reports = {path.stem: Report.load(path) for path in sorted(published.glob("*.jsonl"))}

    def by_title(suites: Iterable[str]) -> dict[str, Report]:
        names = {HEADLINES[suite]: f"cpu-{suite}" for suite in suites}
        return {title: reports[name] for title, name in names.items() if name in reports}

    texts = {name: render(report) for name, report in reports.items()}
    if headlines := by_title(HEADLINES):
        texts["headline"] = headline_table(headlines)
    for path in [*root.glob("*.md"), *root.glob("docs/*.md")]:
        page = path.read_text(encoding="utf-8")
        if (filled := fill_slots(page, texts)) != page:
            path.write_text(filled, encoding="utf-8")
            print(f"Updated {path.relative_to(root)}")
    if charted := by_title(CHARTED):
        from bench.chart import draw_chart  # Nothing else needs matplotlib.

        draw_chart(charted, root / CHART)
        print(f"Updated {CHART}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.publish", description=__doc__)
    parser.add_argument(
        "runs", nargs="*", type=Path, help="folders that `python -m bench` saved, or files in them"
    )
    paths = []
    for run in parser.parse_args().runs:
        found = sorted(run.glob("*.jsonl")) if run.is_dir() else [run]
        if not found or not all(path.is_file() and path.suffix == ".jsonl" for path in found):
            parser.error(f"runs: expected a saved .jsonl report or a folder of them, got {run}")
        paths += found
    publish([Report.load(path) for path in paths])


if __name__ == "__main__":
    main()
