"""What every reader does with a path before it parses anything."""

import os
import warnings
import zipfile
from collections.abc import Iterable
from pathlib import Path

_LEFT_BY_FILE_MANAGERS = ("__MACOSX", "Thumbs.db", "desktop.ini")
_MOST_NAMES = 20


class DataError(ValueError):
    """An input file cannot be used. The message names the file and the cause."""


class DataWarning(UserWarning):
    """The input can be used, but not all of it, or not as its owner might expect."""


def path_from_text(text: str) -> Path:
    """A path that a list names, with either kind of slash. Names are UTF-8 in every locale."""
    return Path(os.fsdecode(text.replace("\\", "/").encode()))


def name_as_text(name: str) -> str:
    """A file's name without the escapes that Python leaves for bytes outside the locale."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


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


def check_sums(path: Path) -> None:
    """Refuses a file of `torch.save` that fails its own checksums, which `torch.load` ignores."""
    try:
        with zipfile.ZipFile(path) as archive:
            # They are all zero after `torch.serialization.set_crc32_options(False)`.
            damaged = any(part.CRC for part in archive.infolist()) and archive.testzip()
    except Exception as error:  # which kind depends on where the file is broken
        raise DataError(f"{path}: the file is damaged: {error}") from None
    if damaged:
        raise DataError(f"{path}: the file is damaged: {damaged} does not match its checksum")


def visible_entries(folder: Path) -> list[Path]:
    """Lists a folder, without hidden files and what file managers leave in it."""
    return sorted(
        entry
        for entry in folder.iterdir()
        if not entry.name.startswith(".") and entry.name not in _LEFT_BY_FILE_MANAGERS
    )


def name_skipped(place: Path, skipped: Iterable[Path | str], reason: str) -> None:
    """Warns once of all that was passed over in `place`."""
    names = [str(name.relative_to(place) if isinstance(name, Path) else name) for name in skipped]
    if len(names) > _MOST_NAMES:
        names[_MOST_NAMES:] = [f"and {len(names) - _MOST_NAMES:,} more"]
    if names:
        warnings.warn(f"{place}: skipped, as {reason}: {', '.join(names)}", DataWarning, 3)
