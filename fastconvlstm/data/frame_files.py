"""Which files of a folder are its frames, and in what order."""

import contextlib
import itertools
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from natsort import natsort_keygen, natsorted, ns

from fastconvlstm.data.files import (
    DataError,
    DataWarning,
    name_as_text,
    name_skipped,
    visible_entries,
)
from fastconvlstm.data.rasters import decode

_FRAME_NAME = re.compile(r"(.+)\.(bmp|gif|jpe?g|npy|p[gnp]m|png|tiff?|webp)(\.gz)?", re.IGNORECASE)
_FLOW_NAME = re.compile(r"(flow_)?[xy]_\d+")  # optical flow, which mmaction2 keeps beside img_*
# A date with its time, or a time of day, counts as one number.
_NUMBER = re.compile(
    r"((?:(?:19|20)\d{2,}|\d{9,})(?:[-_.: thm]\d+)+"
    r"|(?<![a-su-z])\d\d(?:[-_.:hm]\d\d(?!\d))+(?:\.\d+)?"
    r"|(?:(?<![^_=])-)?\d+(?:\.\d+)?)"
)
_YEAR_LAST = re.compile(r"(?<!\d)\d\d?[-_.]\d\d?[-_.](?:19|20)\d\d(?!\d)")


def frame_paths(folder: Path) -> list[Path]:
    """Lists a folder's frames in the order of the numbers in their names, and names the rest.

    Raises:
        DataError: If the names do not make one series.
    """
    if not folder.is_dir():
        found = "a file" if folder.exists() else "nothing"
        raise DataError(f"{folder}: expected a folder of frames, found {found}")
    stems = _stems(folder)
    stems = {path: stem for path, stem in stems.items() if _NUMBER.search(stem)} or stems
    flow = {path for path, stem in stems.items() if _FLOW_NAME.fullmatch(stem)}
    if flow and any(stem.startswith("img_") for stem in stems.values()):
        # Without the folder's name, Python shows this once for a whole data set.
        warnings.warn("skipped the flow_x_* and flow_y_* images beside img_*", DataWarning, 1)
        stems = {path: stem for path, stem in stems.items() if path not in flow}
        known = flow | stems.keys()
    else:
        known = set(stems)
    others = [path for path in visible_entries(folder) if path not in known and not path.is_dir()]
    name_skipped(folder, others, "they are not frames of its series")
    return _in_order(folder, stems)


def frame_clips(root: Path) -> list[Path]:
    """Lists the folders of frames and the ``.npy`` sequences at or below `root`, each once."""
    if not root.is_dir():
        if not root.exists():
            raise DataError(f"{root}: expected a folder of frames, found nothing")
        return [root]
    seen: set[Path] = set()
    skipped: list[Path] = []

    def search(folder: Path) -> Iterator[Path]:
        if folder.resolve() in seen:  # Links can repeat a clip, or form a loop.
            return
        seen.add(folder.resolve())
        clips = sequence_files(folder) or ([folder] if _stems(folder) else [])
        yield from clips
        for entry in natural_entries(folder):
            if entry.is_dir():
                yield from search(entry)
            elif clips != [folder] and entry not in clips:
                skipped.append(entry)

    clips = list(search(root))
    name_skipped(root, skipped, "they are not frames")
    return clips


def has_numbered_frames(folder: Path) -> bool:
    return any(map(_NUMBER.search, _stems(folder).values()))


def sequence_files(folder: Path) -> list[Path]:
    """A folder's ``.npy`` files, if they are clips and not frames. The first one decides."""
    arrays = [path for path in _stems(folder) if ".npy" in map(str.lower, path.suffixes)]
    with contextlib.suppress(DataError):  # A broken file is kept, so that reading it names it.
        if not arrays or len(decode(arrays[0])) == 1:
            return []
    return arrays


def natural_entries(folder: Path) -> list[Path]:
    """Lists a folder with 2 before 10."""
    return natsorted(
        visible_entries(folder), lambda entry: name_as_text(entry.name), alg=ns.IGNORECASE
    )


def _stems(folder: Path) -> dict[Path, str]:
    matches = {entry: _FRAME_NAME.fullmatch(entry.name) for entry in natural_entries(folder)}
    return {
        path: match[1].casefold() for path, match in matches.items() if match and not path.is_dir()
    }


def _in_order(folder: Path, stems: dict[Path, str]) -> list[Path]:
    """In one series, names agree up to some number, and no two have the same one there."""
    parts = {path: _NUMBER.split(stem) for path, stem in stems.items()}  # text, number, text, ...
    if len(parts) < 2 or all(len(each) == 1 for each in parts.values()):
        return list(parts)
    columns = enumerate(zip(*parts.values(), strict=False))
    place = next((index for index, column in columns if len(set(column)) > 1), 0)
    fields = {path: each[place] for path, each in parts.items()}
    key = natsort_keygen(alg=ns.REAL if _are_decimals(list(fields.values())) else ns.INT)
    ordered = sorted(fields, key=lambda path: key(fields[path]))
    for one, other in itertools.pairwise(ordered):
        # Texts stand at the even places. They must not differ, and the numbers must.
        if (key(fields[one]) == key(fields[other])) == bool(place % 2):
            raise _not_one_series(folder, one, other)
    if place % 2 == 0:  # The names differ only in their suffixes.
        raise _not_one_series(folder, *ordered[:2])
    dates = [_YEAR_LAST.search(stem) for stem in stems.values()]
    days = {tuple(re.findall(r"\d+", date[0])) for date in dates if date}
    if all(dates) and sum(len(set(field)) > 1 for field in zip(*days, strict=True)) > 1:
        raise DataError(f"{ordered[0]}: expected a date with the year first, to order frames by")
    return ordered


def _are_decimals(numbers: list[str]) -> bool:
    """Whether 1.25 comes before 1.5. Beside 1.9, a 1.10 shows that the dot only parts counters."""
    fractions = [number.partition(".")[2] for number in numbers]
    is_counter = len(set(map(len, fractions))) > 1 and any(
        len(fraction) > 1 and fraction.endswith("0") for fraction in fractions
    )
    return not is_counter and all(re.fullmatch(r"-?\d{1,12}(\.\d+)?", each) for each in numbers)


def _not_one_series(folder: Path, one: Path, other: Path) -> DataError:
    return DataError(
        f"{folder}: expected one numbered series of frames, got both {one.name} and {other.name}; "
        "give each series a folder of its own"
    )
