"""The lists that come with UCF101, Kinetics and mmaction2, which leave the videos' place open."""

import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from fastconvlstm.data.clip_folders import clip_paths
from fastconvlstm.data.clips import VIDEO_SUFFIX, WHOLE, Clip
from fastconvlstm.data.files import DataError, name_skipped, path_from_text, visible_entries

_GAP = r"[\s,;]+"
_VIDEO_LINE = re.compile(
    rf'"?(?P<path>[^",;\t]+?(?:{VIDEO_SUFFIX}|\.npy))"?(?:{_GAP}"?(?P<label>[^\s",;]+)"?)?', re.I
)
_FOLDER_LINE = re.compile(r"(?P<path>[^,;\t]*?\S)(?:\s+(?P<frames>[1-9]\d*))?\s+(?P<label>\d+)")
_LIST_FOLDERS = ("annotations", "ucftraintestlist")  # which lie beside the videos' folder


def read_plain_list(path: Path, lines: list[str], root: Path | None) -> list[Clip]:
    """Reads lines of ``video label``, ``folder frame_count label`` or ``class/video``.

    Labels that number the clips' folders one to one give way to the folders' names.
    """
    if re.search(r"_test_split\d\.txt", path.name):
        raise DataError(f"{path}: expected labels, but HMDB51's split files number the sides")
    clips = []
    for number, line in enumerate(map(str.strip, lines), 1):
        if not line:
            continue
        if not (clip := _parse_line(line)):
            raise DataError(
                f"{path}, line {number}: expected a header with the columns path and label, or "
                f"lines of one path and one label, got {line[:80]!r}"
            )
        clips.append(clip)
    if not clips:
        raise DataError(f"{path}: expected lines of a path and a label, found none")
    pairs = {(clip.label, clip.path.parent.name) for clip in clips}
    labels, folders = map(set, zip(*pairs, strict=True))
    if 1 < len(pairs) == len(labels) == len(folders) and all(folders) and "".join(labels).isdigit():
        clips = [replace(clip, label=clip.path.parent.name) for clip in clips]
    root = root or _root_of(path, clips)
    return [replace(clip, path=root / clip.path) for clip in clips]


def find_kinetics_videos(path: Path, rows: list[Clip], root: Path | None) -> list[Clip]:
    """Looks under `root` for each row's ``<id>_<start>_<end>``, already cut, or whole ``<id>``.

    Videos vanish from YouTube, so every copy of Kinetics lacks some. Those are named.
    """
    root = root or _data_set_folder(path)
    videos = defaultdict(list)
    for video in clip_paths(root, []):
        videos[video.stem].append(video)
    clips, missing = [], []
    for row in rows:
        name, (start, end) = row.path.name, row.seconds
        cut = videos[f"{name}_{start:06.0f}_{end:06.0f}"]
        found = cut or videos[name]
        if len(found) > 1:
            raise DataError(f"{path}: expected one video of {name}, got {found[0]} and {found[1]}")
        clips += [replace(row, path=each, seconds=WHOLE if cut else row.seconds) for each in found]
        missing += [] if found else [name]
    if not clips:
        raise DataError(f"{path}: expected its videos, such as {missing[0]}, in {root}, found none")
    name_skipped(path, missing, f"{root} has no video of them")
    return clips


def _parse_line(line: str) -> Clip | None:
    match = _VIDEO_LINE.fullmatch(line) or _FOLDER_LINE.fullmatch(line)
    if not match:
        return None
    path, count = path_from_text(match["path"]), match.groupdict().get("frames")
    # Any further number is a second label or an offset, and a list does not say which.
    if match.re is _FOLDER_LINE and re.search(rf"(\s\d+|{VIDEO_SUFFIX}(\s.*)?)$", path.name, re.I):
        return None
    label = match["label"] or path.parent.name
    return Clip(path, label, frame_range=(0, int(count) - 1) if count else WHOLE) if label else None


def _data_set_folder(path: Path) -> Path:
    is_apart = path.resolve().parent.name.lower() in _LIST_FOLDERS
    return path.resolve().parent.parent if is_apart else path.parent


def _root_of(path: Path, clips: list[Clip]) -> Path:
    """The list's own folder, or the one folder of its data set in which its paths exist."""
    base = _data_set_folder(path)
    for folders in ([path.parent], [base], visible_entries(base)):
        roots = [each for each in folders if any((each / c.path).exists() for c in clips[:100])]
        if len(roots) > 1:
            raise DataError(
                f"{path}: its paths exist in both {roots[0]} and {roots[1]}; give one as the root"
            )
        if roots:
            return roots[0]
    return path.parent
