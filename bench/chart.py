"""The README's chart: a panel for each suite, and a bar for each workload and mode."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.registry import TRAINING
from bench.report import Report
from bench.tables import describe_threads, group_by

TRAINING_COLOR, OTHER_COLOR = "#e8923a", "#2563a8"


def draw_chart(reports: Mapping[str, Report], path: Path) -> None:
    """Draws `reports`, by title, each at its highest thread count."""
    figure = Figure(figsize=(4.2 * len(reports), 4.4), layout="constrained")
    panels = figure.subplots(1, len(reports), squeeze=False)[0]
    for axes, (title, report) in zip(panels, reports.items(), strict=True):
        _draw_panel(axes, title, report)
    hardware = dict.fromkeys(report.hardware for report in reports.values())
    figure.supxlabel(f"Speed-up over the fastest peer, on {' and '.join(hardware)}", size=10)
    # With a fixed salt and no date, the same results give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "chart", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


def _draw_panel(axes: Axes, title: str, report: Report) -> None:
    threads = max(result.threads for result in report.results)
    shown = [result for result in report.results if result.threads == threads]
    groups = group_by(shown, lambda result: result.mode)
    names = list(dict.fromkeys(result.name for result in report.results))
    thickness = 0.8 / len(groups)
    for index, (mode, results) in enumerate(groups.items()):
        offset = (index + 0.5) * thickness - 0.4
        bars = axes.barh(
            [names.index(result.name) + offset for result in results],
            [result.speed_up() for result in results],
            thickness,
            color=TRAINING_COLOR if mode == TRAINING else OTHER_COLOR,
            label=mode,
        )
        axes.bar_label(bars, fmt="%.1fx", padding=2, size=8)
    axes.axvline(1, color="0.25", linewidth=0.8, linestyle=":")
    axes.set(
        yticks=range(len(names)), yticklabels=names, ylim=(len(names) - 0.5, -0.5), xmargin=0.12
    )
    axes.set_title(
        f"{title.partition(' with')[0]}, {describe_threads(threads)}", pad=24, weight="bold"
    )
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 0.98), ncols=len(groups), frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
