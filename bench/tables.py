"""Reports as Markdown tables, padded so that they also read well in a terminal."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import geometric_mean
from typing import TypeVar

from bench.report import OURS, Result

MOST_NAMES_IN_A_NOTE = 4
TIMING_NOISE = 0.05  # Two timings of one call differ by about this much.

Row = dict[str, str]
Columns = Mapping[str, Callable[[Result], str]]
Subsets = Mapping[str, Callable[[Result], bool]]
Key = TypeVar("Key")


def speed_tables(
    results: Sequence[Result], columns: Columns, subsets: Subsets | None = None
) -> str:
    """A table for each mode: the first thread count in full, and the others' speed-ups beside it.

    Geometric means close it: of all workloads, of each of `subsets`, and against PyTorch alone.
    """
    sections = []
    for mode, of_mode in group_by(results, lambda result: result.mode).items():
        first_threads = of_mode[0].threads
        rows: dict[str, Row] = {}
        means: dict[str, Row] = {}
        for threads, group in group_by(of_mode, lambda result: result.threads).items():
            is_first = threads == first_threads
            heading = "Speed-up" if is_first else f"With {describe_threads(threads)}"
            for result in group:
                row = rows.setdefault(result.name, {"Workload": result.name, "Shape": result.shape})
                if is_first:
                    row |= speed_row(result, columns)
                row[heading] = format_ratio(result.speed_up())
            for title, mean in _means(group, subsets or {}).items():
                means.setdefault(title, {"Workload": title})[heading] = f"**{format_ratio(mean)}**"
        table = markdown_table([*rows.values(), *means.values()])
        sections.append(f"**{describe_group(mode, first_threads)}**\n\n{table}")
    return "\n\n".join(sections)


def _means(results: Sequence[Result], subsets: Subsets) -> dict[str, float]:
    if len(results) < 2:
        return {}
    means = {"**Mean**": mean_speed_up(results)}
    for title, is_member in subsets.items():
        if members := list(filter(is_member, results)):
            means[f"Mean, {title}"] = mean_speed_up(members)
    if any(result.peers() != result.peers(pytorch_only=True) for result in results) and (
        members := [result for result in results if result.peers(pytorch_only=True)]
    ):
        means["Mean, PyTorch peers only"] = mean_speed_up(members, pytorch_only=True)
    return means


def speed_row(result: Result, columns: Columns) -> Row:
    peer = result.fastest_peer()
    return {
        "Workload": result.name,
        "Shape": result.shape,
        "Time": format_seconds(result.seconds[OURS]),
        "Fastest peer": f"{format_seconds(result.seconds[peer])}, {peer}",
        "Speed-up": format_ratio(result.speed_up()),
        **{heading: cell(result) for heading, cell in columns.items()},
    }


def speed_up_of(variant: str) -> Callable[[Result], str]:
    """A column for another way of calling ours, which is blank where a workload has none."""
    return lambda result: (
        format_ratio(result.speed_up(variant)) if variant in result.seconds else ""
    )


def side_by_side(results: Sequence[Result], cell: Callable[[Result], str]) -> str:
    """A row for each workload, and a column for each mode and thread count."""
    rows = {result.name: {"Workload": result.name, "Shape": result.shape} for result in results}
    modes = list(dict.fromkeys(result.mode for result in results))
    ordered = sorted(results, key=lambda result: (modes.index(result.mode), result.threads))
    headings = dict.fromkeys((describe_group(each.mode, each.threads) for each in ordered), "")
    for row in rows.values():
        row |= headings
    for result in results:
        rows[result.name][describe_group(result.mode, result.threads)] = cell(result)
    return markdown_table(list(rows.values()))


def sweep_table(groups: Mapping[str, Sequence[Result]]) -> str:
    """A summary of each group, with the workload that it leads on by the least."""
    rows = []
    for group, members in groups.items():
        if members:
            worst = min(members, key=Result.speed_up)
            row = {"Group": group, "Timings": str(len(members))}
            row["Mean"] = format_ratio(mean_speed_up(members))
            losses = sum(result.speed_up() < 1 / (1 + TIMING_NOISE) for result in members)
            row[f"Over {TIMING_NOISE:.0%} slower"] = str(losses)
            row["Worst"] = format_ratio(worst.speed_up())
            row["Worst workload"] = f"{worst.name}, {worst.mode}: {worst.shape}"
            rows.append(row)
    return markdown_table(rows)


def left_out_notes(results: Iterable[Result]) -> str:
    """Says which peers took no part in which workloads, and why."""
    workloads: dict[tuple[str, str], dict[str, None]] = {}
    for result in results:
        for peer_and_reason in result.left_out.items():
            workloads.setdefault(peer_and_reason, {})[result.name] = None
    notes = []
    for (peer, reason), names in workloads.items():
        is_few = len(names) <= MOST_NAMES_IN_A_NOTE
        where = ", ".join(names) if is_few else f"{len(names)} workloads"
        notes.append(f"- `{peer}` is left out of {where}: {reason}.")
    return "\n".join(notes)


def describe_result(result: Result) -> str:
    """Everything that was measured, in one line."""
    times = result.seconds | result.baseline_seconds
    parts = [format_ratio(result.speed_up())] if result.peers() else []
    parts += [f"{name} {format_seconds(seconds)}" for name, seconds in times.items()]
    parts += [f"{name} {format_bytes(count)}" for name, count in result.peak_bytes.items()]
    return "; ".join(parts)


def group_by(results: Iterable[Result], key: Callable[[Result], Key]) -> dict[Key, list[Result]]:
    groups: dict[Key, list[Result]] = {}
    for result in results:
        groups.setdefault(key(result), []).append(result)
    return groups


def describe_threads(threads: int) -> str:
    return f"{threads} thread{'s' if threads > 1 else ''}"


def describe_group(mode: str, threads: int) -> str:
    return f"{mode[0].upper()}{mode[1:]}, {describe_threads(threads)}"


def mean_speed_up(results: Iterable[Result], *, pytorch_only: bool = False) -> float:
    return geometric_mean(result.speed_up(pytorch_only=pytorch_only) for result in results)


def format_ratio(ratio: float) -> str:
    return f"{ratio:.2f}x" if ratio < 10 else f"{ratio:.1f}x"


def format_seconds(seconds: float) -> str:
    milliseconds = seconds * 1e3
    return f"{milliseconds:#.3g} ms" if milliseconds < 99.95 else f"{milliseconds:,.0f} ms"


def format_bytes(count: int) -> str:
    return f"{count / 2**20:,.0f} MiB"


def markdown_table(rows: Sequence[Row]) -> str:
    """Lays out `rows` under their keys, leaving out any column that is empty throughout."""
    headings = dict.fromkeys(heading for row in rows for heading in row)
    widths = {
        heading: max(len(heading), *(len(row.get(heading, "")) for row in rows))
        for heading in headings
        if any(row.get(heading) for row in rows)
    }
    head = {heading: heading for heading in widths}
    rule = {heading: "-" * width for heading, width in widths.items()}
    return "\n".join(
        "| " + " | ".join(row.get(key, "").ljust(width) for key, width in widths.items()) + " |"
        for row in [head, rule, *rows]
    )
