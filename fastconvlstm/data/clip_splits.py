"""Splits clips so that those of one source stay on one side."""

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fastconvlstm.data.clips import WHOLE, Clip
from fastconvlstm.data.files import DataError, DataWarning

# Names that say which recording or person a clip is from.
_SOURCE_NAMES = (
    r"(v_.+_g\d+)_c\d+",  # UCF101
    r"(v_.+_\d\d)_\d\d",  # UCF11
    r"(.{11})_\d{6}_\d{6}",  # Kinetics
    r"(.+)_{label}_[fhul]_[cn]m_np\d.*",  # HMDB51
    r"s\d{3}c\d{3}(p\d{3})r\d{3}a\d{3}.*",  # NTU RGB+D
    r"(?:.*[-_ ])?((?:person|subject|participant|actor)[-_ ]?\d+).*",  # KTH and others
    r"(.+?)[-_ ]+(?:chunk|clip|cut|part|scene|seg|segment)[-_ ]?\d+",
)


def group_by_source(clips: Sequence[Clip], root: Path | None) -> list[Clip]:
    """Gives clips with no group that of their source, if they share it with another.

    The source is what a clip's name states, or else its folder inside its class folder under
    `root`, or else its file, of which it may be one segment among several.
    """
    sources = [_source(clip, root) for clip in clips]
    sizes, by_class = Counter(sources), defaultdict(set)
    for clip, source in zip(clips, sources, strict=True):
        by_class[clip.label].add(source)
    # A class's only source cannot be held out. If it has no other class, its clips are split.
    whole = {source for each in by_class.values() if len(each) > 1 for source in each}
    if divided := [source for source, size in sizes.items() if size > 1 and source not in whole]:
        warnings.warn(
            f"{divided[0]} is the only source of its class, so its clips fall on both sides",
            DataWarning,
            3,
        )
    return [
        replace(clip, group=source) if source in whole and sizes[source] > 1 else clip
        for clip, source in zip(clips, sources, strict=True)
    ]


def split_clips(
    clips: Sequence[Clip], seed: int, held_out: float = 0.25
) -> tuple[list[Clip], list[Clip]]:
    """Gives the training and the held-out clips.

    A test side that came with the clips is kept. Otherwise about the share `held_out` of each
    class is drawn at random, in whole groups.

    Example:
        >>> clips = [Clip(Path(f"{i}.mp4"), "hug", group=f"person {i // 2}") for i in range(8)]
        >>> [len(side) for side in split_clips(clips, seed=0)]
        [6, 2]
    """
    is_held_out = [clip.split == "test" for clip in clips]
    if not any(is_held_out):
        units = _units(clips)
        drawn = _draw(units, [clip.label for clip in clips], seed, held_out)
        is_held_out = [unit in drawn for unit in units]
    training = [clip for clip, out in zip(clips, is_held_out, strict=True) if not out]
    test = [clip for clip, out in zip(clips, is_held_out, strict=True) if out]
    if not test:
        raise DataError(
            "expected clips to hold out (a test side, or a class with two groups or two "
            "unrelated clips), found none"
        )
    if untrained := {clip.label for clip in test} - {clip.label for clip in training}:
        raise DataError(f"expected every class on the training side, missing {sorted(untrained)}")
    return training, test


def _source(clip: Clip, root: Path | None) -> str:
    # Without its suffix, a video is one source with the folder of its frames.
    path = clip.path if clip.path.is_dir() else clip.path.with_suffix("")
    name = path.name.casefold()
    for pattern in _SOURCE_NAMES:
        if match := re.fullmatch(pattern.replace("{label}", re.escape(clip.label.lower())), name):
            return match[1]
    inner_folders = clip.path.relative_to(root).parts[1:-1] if root else ()
    return "/".join(inner_folders) or str(path)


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


def _draw(units: list[str | int], labels: list[str], seed: int, share: float) -> set[str | int]:
    """Draws from the units of each class, and from those that span several classes."""
    classes: dict[str | int, set[str]] = defaultdict(set)
    for unit, label in zip(units, labels, strict=True):
        classes[unit].add(label)
    pools = defaultdict(list)
    for unit, each in classes.items():
        pools[min(each) if len(each) == 1 else None].append(unit)
    left = Counter(label for each in classes.values() for label in each)
    random = np.random.default_rng(seed)
    drawn: set[str | int] = set()
    for pool in pools.values():
        wanted = len(drawn) + max(round(share * len(pool)), 1)
        for unit in (pool[index] for index in random.permutation(len(pool))):
            if len(drawn) < wanted and all(left[label] > 1 for label in classes[unit]):
                drawn.add(unit)
                left.subtract(classes[unit])
    return drawn
