"""Reports as Markdown tables, padded so that they also read well in a terminal."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import geometric_mean

from bench.report import OTHER_RUNTIMES, OURS, Result

WORST_COUNT = 15

Row = dict[str, str]
Columns = Mapping[str, Callable[[Result], str]]


def speed_tables(results: Sequence[Result], columns: Columns) -> str:
    """One table for each mode and thread count, closed by the geometric mean."""
    sections = []
    for (mode, threads), group in by_mode_and_threads(results).items():
        with_runtimes = any(name in result.seconds for result in group for name in OTHER_RUNTIMES)
        rows = [speed_row(result, columns, with_runtimes) for result in group]
        counted = [result for result in group if result.in_mean]
        if len(counted) > 1:
            left_out = ", ".join(result.name for result in group if not result.in_mean)
            mean = {"Workload": "**Geometric mean**", "Shape": left_out and f"without {left_out}"}
            mean["Speed-up"] = f"**{format_ratio(mean_speed_up(counted, pytorch_only=True))}**"
            if with_runtimes:
                mean["Against all"] = f"**{format_ratio(mean_speed_up(counted))}**"
            rows.append(mean)
        sections.append(f"**{describe_group(mode, threads)}**\n\n{markdown_table(rows)}")
    return "\n\n".join(sections)


def side_by_side(results: Sequence[Result]) -> str:
    """Speed-ups alone: a row for each workload, and a column for each mode and thread count."""
    rows = {result.name: {"Workload": result.name, "Shape": result.shape} for result in results}
    for (mode, threads), group in sorted(by_mode_and_threads(results).items()):
        for result in group:
            rows[result.name][describe_group(mode, threads)] = format_ratio(result.speed_up())
    return markdown_table(list(rows.values()))


def sweep_tables(
    groups: Mapping[str, Sequence[Result]], results: Sequence[Result], columns: Columns
) -> str:
    """A summary of each group, then the results with the smallest leads."""
    summary = [
        {
            "Group": group,
            "Timings": str(len(members)),
            "Geometric mean": format_ratio(mean_speed_up(members)),
            "Worst": format_ratio(min(result.speed_up() for result in members)),
            "Slower than PyTorch": str(sum(result.speed_up() < 1 for result in members)),
        }
        for group, members in groups.items()
        if members
    ]
    worst = [
        {"Mode": result.mode, "Threads": str(result.threads), **speed_row(result, columns)}
        for result in sorted(results, key=Result.speed_up)[:WORST_COUNT]
    ]
    return f"{markdown_table(summary)}\n\n**The smallest leads**\n\n{markdown_table(worst)}"


def speed_row(result: Result, columns: Columns, with_runtimes: bool = False) -> Row:
    def fastest(pytorch_only: bool) -> str:
        peer = result.fastest_peer(pytorch_only=pytorch_only)
        return f"{format_seconds(result.seconds[peer])}, {peer}"

    row = {"Workload": result.name, "Shape": result.shape}
    row["Time"] = format_seconds(result.seconds[OURS])
    row["GFLOP/s"] = f"{result.flops / result.seconds[OURS] / 1e9:,.0f}" if result.flops else ""
    row["Fastest PyTorch"] = fastest(pytorch_only=True)
    row["Speed-up"] = format_ratio(result.speed_up(pytorch_only=True))
    if with_runtimes:
        row["Fastest of all"] = fastest(pytorch_only=False)
        row["Against all"] = format_ratio(result.speed_up())
    return row | {heading: cell(result) for heading, cell in columns.items()}


def by_mode_and_threads(results: Iterable[Result]) -> dict[tuple[str, int], list[Result]]:
    groups: dict[tuple[str, int], list[Result]] = {}
    for result in results:
        groups.setdefault((result.mode, result.threads), []).append(result)
    return groups


def describe_group(mode: str, threads: int) -> str:
    return f"{mode[0].upper()}{mode[1:]}, {threads} thread{'s' if threads > 1 else ''}"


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
