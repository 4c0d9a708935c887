"""Reads a clip as the classifier takes it: RGB bytes. Needs ``fastconvlstm[video]``."""

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import av
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastconvlstm.data.clips import WHOLE, Clip
from fastconvlstm.data.containers import open_video, packet_stamps
from fastconvlstm.data.files import DataError
from fastconvlstm.data.frames import frame_readers
from fastconvlstm.data.rasters import reorient
from fastconvlstm.data.timeline import Timeline
from fastconvlstm.ops.arguments import check_count

_Size = tuple[int, int]
_FRAMES = 20


def read_clip(
    clip: Clip | str | os.PathLike[str], frames: int = _FRAMES, size: _Size = (256, 340)
) -> tuple[Tensor, float | None]:
    """Takes `frames` frames equidistant in time, upright, in RGB and resized to `size` (H, W).

    A clip is a video, a folder of frames, or one ``.npy`` or TIFF file of frames. One with fewer
    frames repeats some. Values that bytes cannot hold, such as depths, are stretched so that
    the clip's lowest is 0 and its highest 255.

    Returns:
        The frames, uint8 (frames, 3, H, W), and the seconds between two of them (None if the
        clip is not a video).

    Raises:
        DataError: For a file that is truncated or undecodable, or has over 8192 x 8192 pixels.

    Example:
        >>> np.save("wave.npy", np.zeros((50, 48, 64), np.uint8))
        >>> read_clip("wave.npy")[0].shape
        torch.Size([20, 3, 256, 340])
    """
    check_count("frames", frames)
    clip = clip if isinstance(clip, Clip) else Clip(Path(clip))
    images, seconds = _sample(clip, frames, size)
    levels = _black_and_white(images)
    return torch.stack([_to_bytes(image, levels, size, clip) for image in images]), seconds


def stream_frames(
    source: BinaryIO | str | os.PathLike[str], size: _Size = (256, 340), interval: float = 0.0
) -> Iterator[tuple[float, Tensor]]:
    """Yields (seconds, uint8 frame (3, H, W)) as they are decoded, one every `interval` seconds.

    `source` is a clip as for `read_clip`, or an open binary stream such as a pipe. A clip that is
    not a video yields all its frames, with their numbers as the time.

    Example:
        >>> np.save("wave.npy", np.zeros((5, 48, 64), np.uint8))
        >>> [time for time, frame in stream_frames("wave.npy")]
        [0, 1, 2, 3, 4]
    """
    source = Path(source) if isinstance(source, (str, os.PathLike)) else source
    levels = None
    for time, image in _stream(source, size, interval):
        if levels is None and image.is_floating_point():
            if not isinstance(source, Path):
                raise DataError("a pipe: expected 8-bit frames; deeper grey ones need a file")
            levels = _black_and_white(_sample(Clip(source), _FRAMES, size)[0])
        yield time, _to_bytes(image, levels or (0, 1), size, source)


def _is_frames(path: Path) -> bool:
    return path.is_dir() or path.name.lower().removesuffix(".gz").endswith(
        (".npy", ".tif", ".tiff")
    )


def _sample(clip: Clip, count: int, size: _Size) -> tuple[list[Tensor], float | None]:
    if _is_frames(clip.path):
        if clip.seconds != WHOLE:
            raise DataError(f"{clip}: it has no frame rate; give start_frame and end_frame")
        readers = list(frame_readers(clip.path).values())
        chosen = np.linspace(*_frame_bounds(clip, len(readers)), count).round().astype(int)
        return [readers[index]() for index in chosen], None
    stamps = packet_stamps(clip.path)
    with open_video(clip.path) as video:
        times = Timeline(video).times(stamps, clip.seconds[1], clip.frame_range[1])
    start, end = _time_bounds(clip, times)
    with open_video(clip.path) as video:
        nearest = Timeline(video).nearest(np.linspace(start, end, count))
        return [_upright(frame, size) for frame in nearest], (end - start) / max(count - 1, 1)


def _stream(
    source: Path | BinaryIO, size: _Size, interval: float
) -> Iterator[tuple[float, Tensor]]:
    if isinstance(source, Path):
        if _is_frames(source):
            yield from zip(itertools.count(), (read() for read in frame_readers(source).values()))
            return
        packet_stamps(source)  # refuses a truncated file before the first result
    with open_video(source) as video:
        due = 0.0
        for time, frame in Timeline(video).frames():
            if time >= due - 1e-6:
                yield time, _upright(frame, size)
                due = (math.floor(time / interval + 1e-6) + 1) * interval if interval else 0.0


def _frame_bounds(clip: Clip, count: int) -> tuple[int, int]:
    first, last = clip.frame_range
    # One past the end is allowed: many lists count from 1, or leave the end out.
    if first >= count or count < last < math.inf:
        raise DataError(f"{clip}: expected a segment within its {count} frames")
    return int(first), int(min(last, count - 1))


def _time_bounds(clip: Clip, times: np.ndarray) -> tuple[float, float]:
    first, last = _frame_bounds(clip, len(times))
    start, end = clip.seconds
    # An end rounded up to a whole second is fine. A later one is probably in another unit.
    if start > times[-1] or times[-1] + 1.5 < end < math.inf:
        raise DataError(f"{clip}: expected a segment within its {times[-1]:.2f} seconds")
    return float(max(start, times[first])), float(min(end, times[last]))


def _upright(frame: av.VideoFrame, size: _Size) -> Tensor:
    """Gives RGB bytes of `size`, or floats (1, H, W) for grey that is deeper than a byte."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    # A stored point (x, y) is shown at (a x + c y, b x + d y).
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5] if matrix else (1, 0, 0, 0, 1)
    transpose = abs(b) > abs(a)
    components = frame.format.components
    pixels: np.ndarray
    if len(components) == 1 and components[0].bits > 8 and not frame.format.is_bayer:
        pixels = frame.to_ndarray(format="gray16le")[..., None] / np.float32(65535)
    else:
        height, width = size[::-1] if transpose else size
        pixels = frame.to_ndarray(
            width=width, height=height, format="rgb24", interpolation="BILINEAR"
        )
    across, down = (c, b) if transpose else (a, d)
    pixels = reorient(pixels, transpose, mirror=across < 0, flip=down < 0)
    return torch.from_numpy(pixels.copy()).permute(2, 0, 1)


def _black_and_white(images: Sequence[Tensor]) -> tuple[float, float]:
    """The values to show as 0 and 255: 0 and 1 if that loses nothing, or else the extremes."""
    known = [image[image.isfinite()].numpy() for image in images if image.is_floating_point()]
    if all(np.allclose(np.round(255 * each.clip(0, 1)) / 255, each, 1e-6, 0) for each in known):
        return 0, 1
    values = np.unique(np.concatenate(known)).astype(float)
    if len(values) == 1:
        return 0, 1
    # One value far from the rest, such as a fill of -9999, would leave them a single level.
    if len(values) > 2 and values[1] - values[0] > 10 * (values[-1] - values[1]):
        values = values[1:]
    if len(values) > 2 and values[-1] - values[-2] > 10 * (values[-2] - values[0]):
        values = values[:-1]
    return values[0], values[-1]


def _to_bytes(image: Tensor, levels: tuple[float, float], size: _Size, name: object) -> Tensor:
    if not image.is_floating_point():
        return image
    if len(image) not in (1, 3):
        raise DataError(f"{name}: expected grey or RGB frames, got {len(image)} bands")
    black, white = levels
    image = ((image - black) / (white - black)).nan_to_num().clamp(0, 1)
    image = F.interpolate(image[None], size, mode="bilinear", antialias=True)[0]
    return (255 * image).round().to(torch.uint8).expand(3, -1, -1)
