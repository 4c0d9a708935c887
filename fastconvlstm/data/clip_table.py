"""A CSV file that lists clips under a header."""

import csv
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from fastconvlstm.data.clips import SIDES, WHOLE, Clip
from fastconvlstm.data.files import DataError, path_from_text

_TITLE_LINES = 20
_IN_SECONDS = "(t|time)?({})(time|timestamp)?(s|secs?|seconds)?"
_GROUPS = (
    "group person subject subj participant actor performer signer speaker patient player user "
    "fold session recording sourcevideo source youtube"
)
# Patterns of a title in small letters, without punctuation. An earlier one wins over a later one.
_COLUMNS = {
    "path": ("path", "file", "filename", "filepath", "video", "videopath", "clip", "youtubeid"),
    "label": ("label", "class", "action", "(label|class|action)name", "activity", "category"),
    "start": (_IN_SECONDS.format("start|begin"),),
    "end": (_IN_SECONDS.format("end|stop"),),
    "duration": ("duration(s|secs?|seconds)?",),
    "start_frame": ("(start|begin|first)frame|frame(start|begin)",),
    "end_frame": ("(end|stop|last)frame|frame(end|stop)",),
    "split": ("split", "subset"),
    "group": tuple(name + suffix for name in _GROUPS.split() for suffix in ("", "(id|name|no)")),
}
# Passing over such a column, as in start_ms or is_test, would train on the wrong frames or clips.
_UNREAD_MEANING = re.compile(
    r".*(start|begin|onset|offset).*|(t|time|frame|clip|seg|segment|action)?(end|stop).*"
    r"|(t|time|frame)?(from|to|in|out|until)(time|frame|point|s|ms|secs?)?|t(0|1|min|max)"
    r"|(time|frame)?(segment|interval|span|range)s?|(is)?(train|test|val)(ing|set)?"
)


class Table(NamedTuple):
    clips: list[Clip]  # with the paths as they are written
    has_youtube_ids: bool  # in place of paths, as in Kinetics


def read_clip_table(path: Path, lines: list[str]) -> Table | None:
    """Reads the lines of the table at `path`, or gives None if they have no header.

    The header names the columns: ``path`` and ``label``; optionally ``start`` and ``end``
    (seconds, or h:mm:ss) or ``start_frame`` and ``end_frame``; ``split``; and ``group``.
    """
    if not (found := _find_header(lines)):
        return None
    header_line, delimiter = found
    reader = csv.reader(
        lines[header_line:], delimiter=delimiter, skipinitialspace=True, strict=True
    )
    rows = {}
    try:
        for row in reader:
            rows[header_line + reader.line_num] = [cell.strip() for cell in row]
    except csv.Error as error:
        raise DataError(f"{path}, line {header_line + reader.line_num}: {error}") from None
    header = rows[min(rows)]
    rows = {line: row for line, row in rows.items() if row != header and any(row)}
    if not rows:
        raise DataError(f"{path}: expected rows under the header, found none")
    columns = _choose_columns(path, header, list(rows.values()))
    clips = []
    for line, row in rows.items():
        try:
            if any(row[len(header) :]) or len(row) <= max(columns.values()):
                raise ValueError(f"expected {len(header)} cells, got {len(row)}")
            clips.append(_clip({name: row[index] for name, index in columns.items()}))
        except ValueError as error:
            raise DataError(f"{path}, line {line}: {error}") from None
    for column in ("split", "group"):
        lacking = [clip for clip in clips if getattr(clip, column) is None]
        if 0 < len(lacking) < len(clips):
            raise DataError(
                f"{path}: expected a {column} in every row or in none of the column "
                f"{header[columns[column]]!r}; see {lacking[0]}"
            )
    return Table(clips, _title(header[columns["path"]]) == "youtubeid")


def _title(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.casefold())


def _matching_columns(header: list[str]) -> dict[str, list[int]]:
    found: dict[str, list[int]] = {}
    for column, patterns in _COLUMNS.items():
        for pattern in patterns:
            if indices := [i for i, c in enumerate(header) if re.fullmatch(pattern, _title(c))]:
                found.setdefault(column, indices)
    return found


def _find_header(lines: list[str]) -> tuple[int, str] | None:
    for delimiter in ",;\t| ":
        for number, line in enumerate(lines[:_TITLE_LINES]):
            cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True))
            if {"path", "label"} <= _matching_columns(cells).keys():
                return number, delimiter
    return None


def _choose_columns(path: Path, header: list[str], rows: list[list[str]]) -> dict[str, int]:
    found = _matching_columns(header)
    if "end" in found or "start" not in found:
        found.pop("duration", None)  # It is then the whole file's, or says nothing new.
    used = {index for indices in found.values() for index in indices}
    lacks_end = ("start" in found and not {"end", "duration"} & found.keys()) or (
        "start_frame" in found and "end_frame" not in found
    )
    for index in sorted(set(range(len(header))) - used):
        title = _title(header[index])
        if all("".join(row[index : index + 1]).lower() in SIDES for row in rows):
            found.setdefault("split", [index])  # whatever it is called: set, phase, partition
        elif _UNREAD_MEANING.fullmatch(title) or (lacks_end and re.search("dur|len|frames", title)):
            raise DataError(
                f"{path}: expected start and end in seconds, start_frame and end_frame, or split, "
                f"got the column {header[index]!r}; rename it to one of those, or remove it"
            )
    for column, (first, *others) in found.items():
        if others:
            raise DataError(
                f"{path}: expected one column for the {column}, got {header[first]!r} and "
                f"{header[others[0]]!r}; remove one"
            )
    return {column: indices[0] for column, indices in found.items()}


def _clip(cells: dict[str, str]) -> Clip:
    for column in ("path", "label"):
        if not cells[column]:
            raise ValueError(f"expected a {column}, got an empty cell")
    split = cells.get("split", "")
    if split and split.lower() not in SIDES:
        raise ValueError(f"split: expected one of {list(SIDES)}, got {split!r}")
    start, end = (_number(cells, column, _seconds) for column in ("start", "end"))
    if (duration := _number(cells, "duration", _seconds)) is not None:
        end = (start or 0) + duration
    first, last = (_number(cells, column, _frame_number) for column in ("start_frame", "end_frame"))
    seconds, frame_range = _segment(start, end), _segment(first, last)
    if WHOLE not in (seconds, frame_range):
        raise ValueError("expected a segment in seconds or in frames, got both")
    path = path_from_text(cells["path"])
    group = cells.get("group", "").casefold() or None
    return Clip(path, cells["label"], seconds, frame_range, SIDES.get(split.lower()), group)


def _number(
    cells: dict[str, str], column: str, parse: Callable[[str], float | None]
) -> float | None:
    if not cells.get(column):
        return None
    if (value := parse(cells[column])) is None:
        example = "12.5 or 0:12.5" if parse is _seconds else "300"
        raise ValueError(f"{column}: expected a number like {example}, got {cells[column]!r}")
    return value


def _segment(start: float | None, end: float | None) -> tuple[float, float]:
    start, end = WHOLE[0] if start is None else start, WHOLE[1] if end is None else end
    if start >= end:
        raise ValueError(f"expected start before end, got {start:g} and {end:g}")
    return start, end


def _seconds(text: str) -> float | None:
    if re.fullmatch(r"[1-9][0-9]{0,2},[0-9]{3}", text):
        return None  # 1,250 is one and a quarter in some countries and over a thousand in others
    if not re.fullmatch(
        r"([0-9]+:){0,2}([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]{1,2})?", text
    ):
        return None
    parts = reversed(text.replace(",", ".").split(":"))
    return sum(float(part) * 60**place for place, part in enumerate(parts))


def _frame_number(text: str) -> float | None:
    return float(text) if re.fullmatch(r"[0-9]+(\.00?)?", text) else None
