"""Finds labelled clips on disk. No video is decoded here."""

import os
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from natsort import natsorted, ns

from fastconvlstm.data.clip_folders import read_clip_folder
from fastconvlstm.data.clip_splits import group_by_source, split_clips
from fastconvlstm.data.clip_table import read_clip_table
from fastconvlstm.data.clips import Clip
from fastconvlstm.data.files import DataError, check_file, name_as_text
from fastconvlstm.data.published_lists import find_kinetics_videos, read_plain_list

__all__ = ["class_names", "find_clips", "split_clips"]

MAX_TABLE_BYTES = 128 * 2**20  # about a million rows
_PathLike = str | os.PathLike[str]


def find_clips(
    path: _PathLike, *, test: _PathLike | None = None, root: _PathLike | None = None
) -> list[Clip]:
    r"""Lists the clips of a data set. Labels that differ only in letter case are one class.

    Args:
        path: A folder for each class, holding clips at any depth; ``train`` and ``test`` folders
            that each hold such class folders; one folder of videos named ``<set>_<class>``, as
            in JPL; a CSV file with the columns ``path`` and ``label``; or a list of UCF101,
            Kinetics or mmaction2.
        test: A second such folder or file, to hold out. All of `path` then trains.
        root: The folder that the paths in a file start from.

    Example:
        >>> _ = Path("clips.csv").write_text("path,label\na.mp4,wave\nb.mp4,hug\n")
        >>> class_names(find_clips("clips.csv"))
        ['hug', 'wave']
    """
    path, folder = Path(path), None if root is None else Path(root)
    clips = _read(path, folder)
    if test is not None:
        if any(clip.split == "test" for clip in clips):
            raise DataError(f"{path}: expected only training clips, as {test} is to be held out")
        clips = [replace(clip, split="train") for clip in clips]
        clips += [replace(clip, split="test") for clip in _read(Path(test), folder)]
    spellings: dict[str, str] = {}
    seen = set()
    for index, clip in enumerate(clips):
        label = unicodedata.normalize("NFC", name_as_text(clip.label))
        clips[index] = replace(clip, label=spellings.setdefault(label.casefold(), label))
        # A second copy could land on the other side of the split.
        identity = (clip.path.resolve(), clip.seconds, clip.frame_range)
        if identity in seen:
            raise DataError(f"{path}: expected each clip once, got {clip} twice")
        seen.add(identity)
    if any(clip.group or clip.split == "test" for clip in clips):
        return clips
    return group_by_source(clips, path if path.is_dir() else None)


def class_names(clips: Sequence[Clip]) -> list[str]:
    """The labels of `clips`, each once, with 2 before 10."""
    return natsorted(sorted({clip.label for clip in clips}), alg=ns.IGNORECASE)


def _read(path: Path, root: Path | None) -> list[Clip]:
    if path.is_dir():
        if clips := read_clip_folder(path):
            return clips
        raise DataError(f"{path}: expected class folders of videos or of frame folders, found none")
    check_file(path, MAX_TABLE_BYTES)
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = file.readlines()
    except UnicodeDecodeError as error:
        raise DataError(f"{path}: expected a folder, or a file saved as UTF-8: {error}") from None
    table = read_clip_table(path, lines)
    if table is None:
        return read_plain_list(path, lines, root)
    if table.has_youtube_ids:
        return find_kinetics_videos(path, table.clips, root)
    return [replace(clip, path=(root or path.parent) / clip.path) for clip in table.clips]
