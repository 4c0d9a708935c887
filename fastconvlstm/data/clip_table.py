"""A CSV file that lists clips."""

import csv
import io
import re
from collections.abc import Callable
from pathlib import Path

from fastconvlstm.data.clips import SIDES, WHOLE, Clip
from fastconvlstm.data.files import DataError, check_file

MAX_TABLE_BYTES = 128 * 2**20  # about a million rows
_TITLE_LINES = 20
_COLUMNS = {
    "path": ("path", "file", "filename", "filepath", "video", "videopath", "clip"),
    "label": ("label", "class", "action"),
    "start": ("start", "starts", "starttime", "timestart", "startsec", "startseconds"),
    "end": ("end", "ends", "endtime", "timeend", "endsec", "endseconds"),
    "start_frame": ("startframe", "firstframe"),
    "end_frame": ("endframe", "lastframe"),
    "split": ("split", "subset"),
    "group": ("group", "person", "subject"),
}


def read_clip_table(path: Path) -> list[Clip]:
    """Reads a UTF-8 table with commas, semicolons, tabs or bars between its cells.

    Its header names the columns: ``path`` (relative to the table) and ``label``; optionally
    ``start`` and ``end`` (seconds, or h:mm:ss) or ``start_frame`` and ``end_frame``; ``split``
    (train or test); and ``group``. Other columns are ignored.
    """
    check_file(path, MAX_TABLE_BYTES)
    try:
        lines = io.StringIO(path.read_text(encoding="utf-8-sig")).readlines()
    except UnicodeDecodeError as error:
        raise DataError(
            f"{path}: expected a folder, or a CSV file saved as UTF-8: {error}"
        ) from None
    header_line, delimiter, columns = _find_header(path, lines)
    rows = csv.reader(lines[header_line:], delimiter=delimiter, skipinitialspace=True, strict=True)
    clips = []
    try:
        header = next(rows)
        for row in rows:
            if row == header or not "".join(row).strip():
                continue
            if "".join(row[len(header) :]).strip():
                raise ValueError(f"expected {len(header)} cells, got {len(row)}")
            if len(row) <= max(columns.values()):
                raise ValueError(f"expected {len(header)} cells, got only {len(row)}")
            cells = {name: row[index].strip() for name, index in columns.items()}
            clips.append(_clip(path.parent, cells))
    except (csv.Error, ValueError) as error:
        raise DataError(f"{path}, line {header_line + rows.line_num}: {error}") from None
    if not clips:
        raise DataError(f"{path}: expected rows under the header, found none")
    for column in ("split", "group"):
        lacking = [clip for clip in clips if getattr(clip, column) is None]
        if 0 < len(lacking) < len(clips):
            raise DataError(
                f"{path}: expected a {column} in every row or in none; see {lacking[0]}"
            )
    return clips


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, dict[str, int]]:
    for number, line in enumerate(lines[:_TITLE_LINES]):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True))
            titles = [re.sub(r"[\W_]", "", cell.casefold()) for cell in cells]
            found = {
                column: next(title for title in names if title in titles)
                for column, names in _COLUMNS.items()
                if set(names) & set(titles)
            }
            if "path" not in found or "label" not in found:
                continue
            for cell, title in zip(cells, titles, strict=True):
                if title in found.values() and titles.count(title) > 1:
                    raise DataError(f"{path}: expected one column {cell!r}, got several")
                # Ignoring a column such as start_ms would train on whole recordings.
                if title not in found.values() and re.match(r"start|end|stop", title):
                    raise DataError(
                        f"{path}: expected start and end in seconds, or start_frame and "
                        f"end_frame, got the column {cell!r}"
                    )
            return number, delimiter, {name: titles.index(title) for name, title in found.items()}
    raise DataError(f"{path}: expected a header with the columns path and label, found none")


def _clip(folder: Path, cells: dict[str, str]) -> Clip:
    for column in ("path", "label"):
        if not cells[column]:
            raise ValueError(f"expected a {column}, got an empty cell")
    split = cells.get("split", "")
    if split and split.lower() not in SIDES:
        raise ValueError(f"split: expected one of {list(SIDES)}, got {split!r}")
    seconds = _segment(cells, "start", "end", _seconds)
    frame_range = _segment(cells, "start_frame", "end_frame", _frame_number)
    if WHOLE not in (seconds, frame_range):
        raise ValueError("expected a segment in seconds or in frames, got both")
    path = folder / cells["path"].replace("\\", "/")
    group = cells.get("group", "").casefold() or None
    return Clip(path, cells["label"], seconds, frame_range, SIDES.get(split.lower()), group)


def _segment(
    cells: dict[str, str], first: str, last: str, parse: Callable[[str], float | None]
) -> tuple[float, float]:
    bounds = []
    for column, default in zip((first, last), WHOLE, strict=True):
        value = parse(cells[column]) if cells.get(column) else default
        if value is None:
            example = "12.5 or 0:12.5" if parse is _seconds else "300"
            raise ValueError(f"{column}: expected a number like {example}, got {cells[column]!r}")
        bounds.append(value)
    if bounds[0] >= bounds[1]:
        raise ValueError(f"expected {first} before {last}, got {bounds[0]:g} and {bounds[1]:g}")
    return bounds[0], bounds[1]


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
