"""Data sets whose folders give the labels, and perhaps the split."""

import contextlib
import re
from pathlib import Path

from PIL import Image

from fastconvlstm.data.clips import SIDE_NAME, SIDES, VIDEO_SUFFIX, Clip, side_of
from fastconvlstm.data.files import DataError, name_skipped
from fastconvlstm.data.frame_files import has_numbered_frames, natural_entries, sequence_files

_JPL_NAME = re.compile(r"0*([0-9]+)_0*([0-9]+)")
_COLLECTIONS = ("clips", "data", "flow", "frames", "images", "rawframes", "rgb", "videos")
_USE_A_TABLE = "a CSV file of path and label can be given in place of the folder"


def read_clip_folder(root: Path) -> list[Clip]:
    """Lists the clips in one of the layouts of `find_clips`, and names what it passes over."""
    skipped: list[Path] = []
    entries, paths = natural_entries(root), clip_paths(root, skipped)
    sides = _side_folders([entry for entry in entries if entry.is_dir()])
    if sides:
        inside = _by_entry(root, paths)
        skipped = [path for path in skipped if not sides.keys().isdisjoint(path.parents)]
        skipped += [entry for entry in entries if entry not in sides]
        clips = [
            clip
            for folder, side in sides.items()
            for clip in _read_classes(folder, inside.get(folder, []), side, skipped)
        ]
    elif paths and all(path.parent == root and _JPL_NAME.fullmatch(path.stem) for path in paths):
        names = [path.stem.split("_") for path in paths]
        clips = [
            Clip(path, str(int(label)), group=str(int(group)))
            for path, (group, label) in zip(paths, names, strict=True)
        ]
    else:
        if stray := [path for path in paths if path.parent == root and not path.is_dir()]:
            raise DataError(
                f"{min(stray, key=lambda path: bool(_JPL_NAME.fullmatch(path.stem)))}: expected it "
                f"in a class folder, or all clips named <set>_<class> like 3_7.avi; {_USE_A_TABLE}"
            )
        clips = _read_classes(root, paths, None, skipped)
    name_skipped(root, skipped, "they are not clips in a class folder")
    return clips


def clip_paths(folder: Path, skipped: list[Path], above: tuple[Path, ...] = ()) -> list[Path]:
    """The clips under `folder`. Other files, such as thumbnails, are added to `skipped`."""
    if folder.resolve() in above:
        raise DataError(f"{folder}: expected a folder, found a link to one that contains it")
    paths: list[Path] = []
    others: list[Path] = []
    sequences = set(sequence_files(folder))
    for entry in natural_entries(folder):
        if entry.is_dir():
            paths += clip_paths(entry, skipped, (*above, folder.resolve()))
        else:
            (paths if entry in sequences or _is_video(entry) else others).append(entry)
    if not paths and above and has_numbered_frames(folder):
        return [folder]
    skipped += others
    return paths


def _by_entry(folder: Path, paths: list[Path]) -> dict[Path, list[Path]]:
    entries: dict[Path, list[Path]] = {}
    for path in paths:
        entries.setdefault(folder / path.relative_to(folder).parts[0], []).append(path)
    return entries


def _side_folders(folders: list[Path]) -> dict[Path, str]:
    """The folders of a split: their names are alike but for the side, and both sides are there."""
    families: dict[tuple[str, ...], dict[Path, str]] = {}
    for folder in folders:
        if match := SIDE_NAME.fullmatch(folder.name.lower()):
            families.setdefault((match[1], match[3]), {})[folder] = SIDES[match[2]]
    splits = [sides for sides in families.values() if len(set(sides.values())) == 2]
    if len(splits) > 1:
        one, other = (min(sides) for sides in splits[:2])
        raise DataError(f"{one}: expected one split, got another in {other}; {_USE_A_TABLE}")
    return splits[0] if splits else {}


def _read_classes(
    root: Path, paths: list[Path], split: str | None, skipped: list[Path]
) -> list[Clip]:
    clips, entries = [], _by_entry(root, paths)
    folders = [entry for entry in natural_entries(root) if entry.is_dir()]
    skipped += [entry for entry in entries if not entry.is_dir()]
    for folder in folders:
        inside = entries.get(folder, [])
        if inside == [folder] or (not inside and natural_entries(folder)):
            raise DataError(f"{folder}: expected videos or a folder for each clip, found neither")
        is_nested = bool(inside) and all(path.parent != folder for path in inside)
        if is_nested and (side_of(folder.name) or folder.name.lower() in _COLLECTIONS):
            raise DataError(
                f"{folder}: expected a class, but it is named and filled like a whole data set; "
                "give the folder that holds the class folders, or both a train and a test folder"
            )
        for entry, each in _by_entry(folder, inside).items():
            # The split may also stand inside each class, as in hug/train/1.mp4.
            side = split or SIDES.get(entry.name.lower())
            clips += [Clip(path, folder.name, split=side) for path in each]
    return clips


def _is_video(path: Path) -> bool:
    if path.suffix.lower() == ".gif":
        # A still one is a frame. A broken one is kept, so that decoding names it.
        with contextlib.suppress(Exception), Image.open(path, formats=["GIF"]) as image:
            return getattr(image, "is_animated", False)
    return bool(re.fullmatch(VIDEO_SUFFIX, path.suffix.lower()))
