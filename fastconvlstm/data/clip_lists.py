"""Finds labelled clips on disk, and splits them. Nothing is decoded here."""

import contextlib
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from fastconvlstm.data.clip_table import read_clip_table
from fastconvlstm.data.clips import SIDES, WHOLE, Clip
from fastconvlstm.data.files import DataError, natural_key, visible_entries
from fastconvlstm.data.frames import frame_paths

_VIDEO_SUFFIX = re.compile(
    r"\.(3gp|asf|avi|dv|flv|gif|h264|m2ts|m4v|mkv|mov|mp4|mpe?g|mts|mxf|ogv|ts|vob|webm|wmv|y4m)"
)
_JPL_NAME = re.compile(r"0*([0-9]+)_0*([0-9]+)")


def find_clips(path: str | os.PathLike[str]) -> list[Clip]:
    """Lists the clips of a data set, which may be:

    - a CSV file with the columns ``path`` and ``label`` (see `read_clip_table`);
    - a folder for each class, holding videos or folders of frames, at any depth;
    - ``train`` and ``test`` (or ``val``) folders that each hold such class folders;
    - one folder of videos named ``<set>_<class>``, as in the JPL data set.

    Labels that differ only in letter case are one class.

    Example:
        >>> training, test = split_clips(find_clips("clips"), seed=0)
    """
    path = Path(path)
    clips = _read_folder(path) if path.is_dir() else read_clip_table(path)
    if not clips:
        raise DataError(f"{path}: expected class folders of videos or of frame folders, found none")
    spellings: dict[str, str] = {}
    seen = set()
    for index, clip in enumerate(clips):
        label = unicodedata.normalize("NFC", clip.label)
        clips[index] = replace(clip, label=spellings.setdefault(label.casefold(), label))
        # A second copy could land on the other side of the split.
        identity = (clip.path.resolve(), clip.seconds, clip.frame_range)
        if identity in seen:
            raise DataError(f"{path}: expected each clip once, got {clip} twice")
        seen.add(identity)
    return clips


def class_names(clips: Sequence[Clip]) -> list[str]:
    return sorted({clip.label for clip in clips}, key=natural_key)


def split_clips(
    clips: Sequence[Clip], seed: int, held_out: float = 0.25
) -> tuple[list[Clip], list[Clip]]:
    """Gives the training and the held-out clips.

    A split that came with the clips is kept. Otherwise about the share `held_out` is drawn at
    random: whole groups if the clips have groups, or else that share of each class.
    """
    if any(clip.split for clip in clips):
        is_held_out = [clip.split == "test" for clip in clips]
    else:
        units = _units(clips)
        pools: dict[str, dict[str | int, None]] = defaultdict(dict)
        for clip, unit in zip(clips, units, strict=True):
            pools["" if clip.group else clip.label][unit] = None
        random, drawn = np.random.default_rng(seed), set()
        for pool in map(list, pools.values()):
            count = min(max(round(held_out * len(pool)), 1), len(pool) - 1)
            drawn |= {pool[index] for index in random.permutation(len(pool))[:count]}
        is_held_out = [unit in drawn for unit in units]
    training = [clip for clip, out in zip(clips, is_held_out, strict=True) if not out]
    test = [clip for clip, out in zip(clips, is_held_out, strict=True) if out]
    if not test:
        raise DataError(
            "expected clips to hold out (a test side, two groups, or two clips of a class), "
            "found none"
        )
    if untrained := {clip.label for clip in test} - {clip.label for clip in training}:
        raise DataError(f"expected every class on the training side, missing {sorted(untrained)}")
    return training, test


def _units(clips: Sequence[Clip]) -> list[str | int]:
    """What is drawn as a whole: a group, a run of segments that overlap, or else one clip."""
    units: list[str | int] = [clip.group or index for index, clip in enumerate(clips)]
    spans = [clip.frame_range if clip.seconds == WHOLE else clip.seconds for clip in clips]
    reach: dict[Path, tuple[float, str | int]] = {}
    for index in sorted(range(len(clips)), key=spans.__getitem__):
        (start, end), clip = spans[index], clips[index]
        last_end, unit = reach.get(clip.path, (0, index))
        if start < last_end and not clip.group:
            units[index] = unit
        reach[clip.path] = max(end, last_end), units[index]
    return units


def _read_folder(root: Path) -> list[Clip]:
    folders = [entry for entry in visible_entries(root) if entry.is_dir()]
    loose = [entry for entry in visible_entries(root) if not entry.is_dir() and _is_video(entry)]
    named = loose or folders
    matches = [_JPL_NAME.fullmatch(entry.stem) for entry in named]
    if named and all(matches) and all(_clip_paths(entry) == [entry] for entry in named):
        return [
            Clip(entry, label=match[2], group=match[1])
            for entry, match in zip(named, matches, strict=True)
            if match
        ]
    if loose:
        stray = next(entry for entry, match in zip(loose, matches, strict=True) if not match)
        raise DataError(
            f"{stray}: expected it in a class folder, or named <set>_<class> like 3_7.avi; "
            "a CSV file of path and label can be given in place of the folder"
        )
    sides = [SIDES.get(folder.name.lower()) for folder in folders]
    if set(sides) != {"train", "test"}:
        return _read_classes(root, None)
    return [
        clip
        for folder, side in zip(folders, sides, strict=True)
        for clip in _read_classes(folder, side)
    ]


def _read_classes(root: Path, split: str | None) -> list[Clip]:
    clips = []
    for folder in filter(Path.is_dir, visible_entries(root)):
        paths = _clip_paths(folder)
        if paths == [folder] or (not paths and visible_entries(folder)):
            raise DataError(f"{folder}: expected videos or a folder for each clip, found neither")
        clips += [Clip(path, folder.name, split=split) for path in paths]
    return clips


def _clip_paths(entry: Path, above: frozenset[Path] = frozenset()) -> list[Path]:
    """The videos and frame folders at or under `entry`. Images beside clips are thumbnails."""
    if not entry.is_dir():
        return [entry] if _is_video(entry) else []
    if entry.resolve() in above:
        raise DataError(f"{entry}: expected a folder, found a link to one that contains it")
    above |= {entry.resolve()}
    paths = [path for child in visible_entries(entry) for path in _clip_paths(child, above)]
    return paths or ([entry] if frame_paths(entry) else [])


def _is_video(path: Path) -> bool:
    if path.suffix.lower() == ".gif":
        # A still one is a frame. A broken one is kept, so that decoding names it.
        with contextlib.suppress(Exception), Image.open(path, formats=["GIF"]) as image:
            return getattr(image, "is_animated", False)
    return bool(_VIDEO_SUFFIX.fullmatch(path.suffix.lower()))
