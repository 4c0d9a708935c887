"""What every reader does with a path before it parses anything."""

import re
from collections.abc import Collection
from pathlib import Path


class DataError(ValueError):
    """An input file cannot be used. The message names the file and the cause."""


def check_file(path: Path, max_bytes: int | None = None) -> None:
    """Refuses what is missing, is not a regular file (a pipe would block), or is too large."""
    if not path.is_file():
        found = "something else" if path.exists() else "nothing"
        raise DataError(f"{path}: expected a file, found {found}")
    size = path.stat().st_size
    if size == 0:
        raise DataError(f"{path}: the file is empty")
    if max_bytes is not None and size > max_bytes:
        raise DataError(f"{path}: expected at most {max_bytes:,} bytes, got {size:,}")


def visible_entries(folder: Path) -> list[Path]:
    """Lists a folder in natural order (2 before 10), without what file managers leave in it."""
    entries = (
        entry
        for entry in folder.iterdir()
        if not entry.name.startswith(".") and entry.name != "__MACOSX"
    )
    return sorted(entries, key=lambda entry: natural_key(entry.name))


def files_with_suffix(folder: Path, suffixes: Collection[str]) -> list[Path]:
    return [
        entry
        for entry in visible_entries(folder)
        if entry.suffix.lower() in suffixes and not entry.is_dir()
    ]


def natural_key(name: str) -> tuple[list[int | str], str]:
    parts = re.split(r"([0-9]+)", name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name
