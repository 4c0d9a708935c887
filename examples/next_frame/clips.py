"""Clips to learn from: moving digits, or folders of frames. NaN marks a pixel with no data."""

import argparse
import random
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastconvlstm.data.clips import side_of
from fastconvlstm.data.frame_files import frame_clips, frame_paths
from fastconvlstm.data.frames import frame_readers, read_frames, share_color_scale
from training.command_line import UsageError

CANVAS_SIDE, DIGIT_SIDE, TOP_SPEED = 32, 14, 2
MAX_BYTES = 8 * 2**30
MAX_VALUE = 5e18  # The square of a difference must fit in float32. Fills start at 1e20.


class Clips(NamedTuple):
    """Each clip is (T, C, H, W). They may differ in all but C."""

    training: list[Tensor]
    held_out: list[Tensor]
    held_out_name: str


def moving_digits(frames: int, generator: random.Random) -> Clips:
    """Pairs of scikit-learn's handwritten digits that bounce around. Some digits are held out."""
    from sklearn.datasets import load_digits

    digits = torch.tensor(load_digits().images, dtype=torch.float32)[:, None] / 16
    digits = F.interpolate(digits, (DIGIT_SIDE, DIGIT_SIDE), mode="bicubic").clamp(0, 1)
    room = CANVAS_SIDE - DIGIT_SIDE

    def path() -> list[int]:
        start, speed = generator.randint(0, room), generator.randint(-TOP_SPEED, TOP_SPEED)
        return [abs((start + speed * step + room) % (2 * room) - room) for step in range(frames)]

    def clip(choices: Tensor) -> Tensor:
        layers = torch.zeros(2, frames, 1, CANVAS_SIDE, CANVAS_SIDE)
        for layer in layers:
            digit = choices[generator.randrange(len(choices))]
            for frame, top, left in zip(layer, path(), path(), strict=True):
                frame[:, top : top + DIGIT_SIDE, left : left + DIGIT_SIDE] = digit
        return layers.amax(0)

    training, held_out = digits[:1500], digits[1500:]
    return Clips(
        [clip(training) for _ in range(1024)], [clip(held_out) for _ in range(64)], "unseen digits"
    )


def folder_clips(options: argparse.Namespace) -> Clips:
    """Reads each folder of images or array under `options.data`, and holds out whole clips."""
    folders = _usable_folders(options.data, options.frames)
    held_out = _choose_held_out(folders, options.held_out)
    indices = options.palette == "indices" or (
        options.palette == "auto"
        and all(map(Path.is_dir, folders.values()))
        and share_color_scale(path for folder in folders.values() for path in frame_paths(folder))
    )
    clips = {}
    for name, folder in folders.items():
        clips[name] = clip = read_frames(
            folder,
            size=options.size and tuple(options.size),
            max_side=options.max_side,
            no_data=options.no_data,
            indices=indices,
        )
        low, high = _value_range(clip)
        if max(-low, high) > MAX_VALUE:
            _refuse_fill(folder, options.no_data)
        kind = {1: "grey", 3: "colour"}.get(clip.shape[1], f"{clip.shape[1]} bands")
        print(
            f"{name}: {len(clip)} frames, read at {clip.shape[3]}x{clip.shape[2]} as "
            f"{'palette indices' if indices else kind}, from {low:.4g} to {high:.4g}"
        )
        if sum(each.nbytes for each in clips.values()) > MAX_BYTES:
            raise UsageError(f"the frames take over {MAX_BYTES >> 30} GiB; lower --max-side")
    examples = {clip.shape[1]: name for name, clip in clips.items()}
    if len(examples) > 1 and examples.keys() != {1, 3}:
        found = " and ".join(f"{count} in {name}" for count, name in examples.items())
        raise UsageError(f"--data: expected one number of bands, got {found}")
    clips = {name: clip.expand(-1, max(examples), -1, -1) for name, clip in clips.items()}

    if held_out:
        training = [clip for name, clip in clips.items() if name not in held_out]
        return Clips(training, [clips[name] for name in held_out], ", ".join(held_out))
    (clip,) = clips.values()
    if len(clip) < 2 * options.frames:
        raise UsageError(
            f"--data: expected a second clip to hold out, or one of {2 * options.frames} frames "
            f"to split, got one of {len(clip)}; a lower --frames needs fewer"
        )
    count = max(len(clip) // 5, options.frames)
    return Clips([clip[:-count]], [clip[-count:]], f"the last {count} frames")


def _value_range(frames: Tensor) -> tuple[float, float]:
    known = frames[~frames.isnan()]
    return (known.min().item(), known.max().item()) if len(known) else (torch.nan, torch.nan)


def _refuse_fill(clip: Path, no_data: float | None) -> None:
    """Reads the frames again, since shrinking them has mixed the value with its neighbours."""
    for name, read in frame_readers(clip, no_data).items():
        if abs(value := max(_value_range(read()), key=abs)) > MAX_VALUE:
            raise UsageError(
                f"{name}: expected values up to {MAX_VALUE:g}, got {value:.9g}; if that marks "
                f"missing data, pass --no-data={value:.9g}"
            )


def _usable_folders(root: Path, frames: int) -> dict[str, Path]:
    folders = {}
    for folder in frame_clips(root):
        name = root.resolve().name if folder == root else folder.relative_to(root).as_posix()
        if (count := len(frame_readers(folder))) >= frames:
            folders[name + "/." if name in folders else name] = folder
        else:
            print(f"{name}: left out, as it has {count} of the {frames} frames needed (--frames)")
    if not folders:
        raise UsageError(
            f"--data: expected folders of at least {frames} images in {root}, got none"
        )
    return folders


def _choose_held_out(folders: dict[str, Path], wanted: Sequence[Path] | None) -> list[str]:
    names = list(folders)
    if wanted is None:
        tests = [name for name in names if side_of(name.split("/")[0]) == "test"]
        if tests and any(side_of(name.split("/")[0]) == "train" for name in names):
            return tests
        return names[-max(len(names) // 5, 1) :] if len(names) > 1 else []
    chosen = {path.as_posix() for path in wanted}
    if not chosen < set(names):
        raise UsageError(f"--held-out: expected some but not all of {names}, got {sorted(chosen)}")
    return [name for name in names if name in chosen]


def random_batch(
    clips: Sequence[Tensor], batch: int, frames: int, crop: int, generator: random.Random
) -> Tensor:
    """Cuts (T, B, C, H, W) out of the clips, mirrored at random so that motion goes every way."""
    side = min(crop, *(size for clip in clips for size in clip.shape[2:]))
    windows = []
    for clip in generator.choices(clips, [len(clip) - frames + 1 for clip in clips], k=batch):
        for axis, length in ((0, frames), (2, side), (3, side)):
            clip = clip.narrow(axis, generator.randint(0, clip.shape[axis] - length), length)
        clip = clip.flip([axis for axis in (2, 3) if generator.random() < 0.5])
        windows.append(clip.mT if generator.random() < 0.5 else clip)
    return torch.stack(windows, 1)


def mean_and_spread(clips: Sequence[Tensor]) -> tuple[float, float]:
    """The mean and the standard deviation of the pixels that have data."""
    count = sum(int(clip.isfinite().sum()) for clip in clips)
    if count == 0:
        raise UsageError("--data: expected pixels with data in the training clips, got none")
    mean = sum(float(clip.nansum(dtype=torch.float64)) for clip in clips) / count
    variance = sum(float((clip.double() - mean).square().nansum()) for clip in clips) / count
    return mean, variance**0.5 or 1.0
