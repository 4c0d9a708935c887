"""Motion captures from the Event Capture and Annotation Tool (ECAT).

The data of Do and Pustejovsky is in ``data/`` of github.com/tuandnvn/ecat_learning.
"""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import torch
from torch import Tensor

from fastconvlstm.data import event_tuples
from fastconvlstm.data.files import (
    DataError,
    check_file,
    name_as_text,
    name_skipped,
    visible_entries,
)

WINDOW_FRAMES = 20
WINDOW_STRIDE = 5
JOINTS = 13  # spine-shoulder, then shoulder, elbow, wrist, hand, tip and thumb: left, then right
CORNERS = 4  # of the marker on each of the two objects
COORDINATES = 3 * (JOINTS + 2 * CORNERS)
MAX_FILE_BYTES = 256 * 2**20  # the largest published file has 2 MB
MAX_METRES = 1e6  # squares of distances stay finite in float32

_ROLES = {"none": None, "subject": 0, "object": 1, "theme": 2, "locative": 2}
_VERBS = {name.lower(): index for index, name in enumerate(event_tuples.VERBS)}
_PREPOSITIONS = {name.lower(): index for index, name in enumerate(event_tuples.PREPOSITIONS)}
_PREPOSITIONS["across"] = _PREPOSITIONS["past"]  # its name in files from before 2018


@dataclass(frozen=True, eq=False)
class Capture:
    """One recording.

    Attributes:
        source: The stem of its file's name.
        name: Its name within that file.
        frames: (frames, 63): x, y, z in metres of 13 joints, then of each object's 4 corners.
        labels: (windows, 5), a tuple for each window, or None if the file gives none.
    """

    source: str
    name: str
    frames: Tensor
    labels: Tensor | None

    def windows(self) -> Tensor:
        """(windows, 20, 63). Window i covers frames 5i to 5i + 19."""
        starts = WINDOW_STRIDE * torch.arange(_window_count(len(self.frames)))
        return self.frames[starts[:, None] + torch.arange(WINDOW_FRAMES)]


def read_captures(path: str | os.PathLike[str]) -> list[Capture]:
    """Reads an ECAT file, or every ``.txt`` and ``.xml`` file in a folder.

    Sessions without frames are left out.

    Raises:
        DataError: For a file that is truncated, malformed or larger than 256 MiB.

    Example:
        >>> bodies = "".join(f"<o>{'0,' * count}</o>" for count in (39, 12, 12))
        >>> frames = 25 * f"<frame>{bodies}</frame>"
        >>> _ = Path("push.xml").write_text(f"<project><session>{frames}</session></project>")
        >>> read_captures("push.xml")[0].windows().shape
        torch.Size([2, 20, 63])
    """
    path = Path(path)
    files = [path]
    if path.is_dir():
        entries = visible_entries(path)
        files = [e for e in entries if e.suffix.lower() in (".txt", ".xml") and not e.is_dir()]
        name_skipped(path, sorted(set(entries) - set(files)), "they are not .txt or .xml files")
    captures = [capture for file in files for capture in _read_file(file)]
    if not captures:
        raise DataError(f"{path}: expected ECAT captures (XML in .txt or .xml files), found none")
    return captures


def split_captures(
    captures: Sequence[Capture], salt: int = 1, fifths: int = 3
) -> tuple[list[Capture], list[Capture]]:
    """Splits each file's captures into a training and a held-out side, alike on every machine.

    Captures are ordered by the SHA-256 of ``<salt>/<source>/<name>``, and the first `fifths` / 5
    of them train. Windows overlap, so only whole captures can be held out.
    """

    def digest(capture: Capture) -> str:
        return hashlib.sha256(f"{salt}/{capture.source}/{capture.name}".encode()).hexdigest()

    sizes = Counter(capture.source for capture in captures)
    groups = defaultdict(list)
    for capture in sorted(captures, key=digest):
        # Files of one capture form one group, or none of them would ever train.
        groups[capture.source if sizes[capture.source] > 1 else ""].append(capture)
    training, held_out = [], []
    for _, group in sorted(groups.items()):
        count = fifths * len(group) // 5
        training += group[:count]
        held_out += group[count:]
    return training, held_out


def _window_count(frames: int) -> int:
    return max((frames - WINDOW_FRAMES) // WINDOW_STRIDE + 1, 0)


def _read_file(path: Path) -> list[Capture]:
    check_file(path, MAX_FILE_BYTES)
    try:
        root = ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, LookupError, ValueError, OSError) as error:
        raise DataError(f"{path}: expected a whole ECAT file in XML: {error}") from None
    captures = []
    for number, session in enumerate(root.iterfind(".//{*}session"), 1):
        name = session.get("name", str(number))
        where = f"{path}, session {name!r}"
        frames = _read_frames(session, where)
        if len(frames):
            labels = _read_labels(session, _window_count(len(frames)), where)
            captures.append(Capture(name_as_text(path.stem), name, frames, labels))
    return captures


def _read_frames(session: ElementTree.Element, where: str) -> Tensor:
    rows = []
    for index, frame in enumerate(session.iterfind(".//{*}frame")):
        place = f"{where}, frame {index}"
        if (frame.get("no", str(index)).strip().lstrip("0") or "0") != str(index):
            raise DataError(
                f"{place}: expected frames numbered from 0 without gaps, got {frame.get('no')!r}"
            )
        bodies = sorted(frame, key=lambda body: body.get("type", "").strip().lower() != "rig")
        fields = [(body.text or "").strip().rstrip(",").split(",") for body in bodies]
        counts = [len(numbers) for numbers in fields]
        if counts != [3 * JOINTS, 3 * CORNERS, 3 * CORNERS]:
            raise DataError(
                f"{place}: expected a rig of 39 comma-separated numbers and two glyphs of 12, "
                f"got {counts[:8]}"
            )
        try:
            rows.append([float(number) for numbers in fields for number in numbers])
        except ValueError as error:
            raise DataError(f"{place}: {error!s:.100}") from None
    frames = torch.tensor(rows, dtype=torch.float32).reshape(-1, COORDINATES)
    unusable = (~(frames.abs() <= MAX_METRES)).nonzero()
    if len(unusable):
        index, column = unusable[0].tolist()
        raise DataError(
            f"{where}, frame {index}: expected coordinates in metres, got {rows[index][column]}"
        )
    return frames


def _read_labels(session: ElementTree.Element, windows: int, where: str) -> Tensor | None:
    # As in the authors' code, an event's position says which window it labels. The start and end
    # attributes are off that grid in one event of twenty.
    events = session.findall(".//{*}event")
    if not events and windows:
        return None
    if len(events) != windows:
        raise DataError(
            f"{where}: expected {windows} events, one for each window of {WINDOW_FRAMES} frames "
            f"at a stride of {WINDOW_STRIDE}, got {len(events)}"
        )
    tuples = [
        _parse_event(event.text or "", f"{where}, event {index}")
        for index, event in enumerate(events)
    ]
    return torch.tensor(tuples, dtype=torch.int64).reshape(-1, len(event_tuples.SLOTS))


def _parse_event(text: str, where: str) -> list[int]:
    """A file gives each entity's role; a tuple gives each role's entity."""
    try:
        *entity_roles, verb, preposition = (word.strip().lower() for word in text.split(","))
        event = [event_tuples.NONE] * 3 + [_VERBS[verb], _PREPOSITIONS[preposition]]
        for entity, role in zip((1, 2, 3), entity_roles, strict=True):
            if (slot := _ROLES[role]) is not None:
                if event[slot]:
                    raise ValueError(role)
                event[slot] = entity
    except (KeyError, ValueError):
        raise DataError(
            f"{where}: expected three distinct roles of {list(_ROLES)}, a verb of {list(_VERBS)} "
            f"and a preposition of {list(_PREPOSITIONS)}, got {text.strip()[:80]!r}"
        ) from None
    return event
