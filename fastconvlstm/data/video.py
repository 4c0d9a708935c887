"""Decodes video files and folders of frames. Needs ``fastconvlstm[video]``."""

import contextlib
import itertools
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import av
import numpy as np
import torch
import torch.nn.functional as F
from av.container import InputContainer
from torch import Tensor

from fastconvlstm.data.clips import WHOLE, Clip
from fastconvlstm.data.files import DataError, check_file
from fastconvlstm.data.frames import MAX_PIXELS, frame_paths, read_frame
from fastconvlstm.ops.arguments import check_count

_SEEK_SECONDS = 10.0  # across a shorter gap, decoding on is cheaper than going back to a key frame
_Size = tuple[int, int]


class _Unusable(Exception):
    """`_open_video` adds the file's name to this."""


def read_clip(
    clip: Clip | str | os.PathLike[str], frames: int = 20, size: _Size = (256, 340)
) -> tuple[Tensor, float | None]:
    """Takes `frames` frames equidistant in time, upright, in RGB and resized to `size` (H, W).

    A clip with fewer frames repeats some.

    Returns:
        The frames, uint8 (frames, 3, H, W), and the seconds between two of them (None for a
        folder of frames).

    Raises:
        DataError: For a file that is truncated or undecodable, or has over 8192 x 8192 pixels.

    Example:
        >>> frames, _ = read_clip("clips/wave/1.mp4")
        >>> frames.shape
        torch.Size([20, 3, 256, 340])
    """
    check_count("frames", frames)
    clip = clip if isinstance(clip, Clip) else Clip(Path(clip))
    if clip.path.is_dir():
        if clip.seconds != WHOLE:
            raise DataError(f"{clip}: a folder has no frame rate; give start_frame and end_frame")
        files = _frame_files(clip.path)
        first, last = _frame_bounds(clip, len(files))
        chosen = np.linspace(first, last, frames).round().astype(int)
        return torch.stack([_read_image(files[index], size) for index in chosen]), None

    with _open_video(clip.path) as container:
        start, end = _time_bounds(clip, _frame_times(container, clip.path))
    with _open_video(clip.path) as container:
        nearest = _nearest_frames(container, np.linspace(start, end, frames))
        images = torch.stack([_to_tensor(frame, size) for frame in nearest])
    return images, (end - start) / max(frames - 1, 1)


def stream_frames(
    source: BinaryIO | str | os.PathLike[str], size: _Size = (256, 340), interval: float = 0.0
) -> Iterator[tuple[float, Tensor]]:
    """Yields (seconds, uint8 frame (3, H, W)) as they are decoded, one every `interval` seconds.

    `source` is a video file, or an open binary stream such as a pipe. A folder yields all its
    frames, with their numbers as the time.
    """
    if isinstance(source, (str, os.PathLike)):
        source = Path(source)
        if source.is_dir():
            for number, file in enumerate(_frame_files(source)):
                yield number, _read_image(file, size)
            return
        with _open_video(source) as container:
            _frame_times(container, source)  # refuses a truncated file before the first result
    with _open_video(source) as container:
        due = 0.0
        for time, frame in _Timeline(container).frames():
            if time >= due - 1e-6:
                yield time, _to_tensor(frame, size)
                due = (math.floor(time / interval + 1e-6) + 1) * interval if interval else 0.0


@contextlib.contextmanager
def _open_video(source: Path | BinaryIO) -> Iterator[InputContainer]:
    name = source if isinstance(source, Path) else getattr(source, "name", "the stream")
    # FFmpeg gets an open file and no protocols, so neither a file's name nor a playlist inside it
    # can make it fetch anything.
    options = {"protocol_whitelist": "none", "max_pixels": str(MAX_PIXELS)}
    try:
        with contextlib.ExitStack() as stack:
            if isinstance(source, Path):
                check_file(source)
                source = stack.enter_context(source.open("rb"))
            container = av.open(source, "r", options=options, metadata_errors="ignore")
            stack.enter_context(container)
            if not container.streams.video or container.streams.video[0].codec_context is None:
                raise _Unusable("it has no video stream that FFmpeg can decode")
            codec = container.streams.video[0].codec_context
            if codec.width * codec.height > MAX_PIXELS:
                raise _Unusable(f"{codec.width}x{codec.height} is over {MAX_PIXELS:,} pixels")
            yield container
    except (av.FFmpegError, OSError, _Unusable) as error:
        reason = getattr(error, "strerror", None) or error
        raise DataError(f"{name}: expected a whole, readable video: {reason}") from None


def _frame_seconds(stream: av.VideoStream) -> float:
    return 1 / float(stream.average_rate or stream.guessed_rate or 25)


def _frame_times(container: InputContainer, path: Path) -> np.ndarray:
    """Each frame's seconds after the first, from the packets alone: nothing is decoded."""
    video = container.streams.video[0]
    stamps: list[int | None] = []
    reached = 0.0
    for packet in container.demux():
        if packet.size == 0:
            continue
        stamp = packet.dts if packet.pts is None else packet.pts
        if stamp is not None:
            reached = max(reached, float((stamp + (packet.duration or 0)) * packet.time_base))
        if packet.stream is video and not packet.is_discard:
            if packet.is_corrupt:
                raise DataError(f"{path}: truncated or damaged at frame {len(stamps)}")
            stamps.append(stamp)
    if not stamps:
        raise _Unusable("it has no frames")
    if None in stamps:
        return np.arange(len(stamps)) * _frame_seconds(video)
    promised = (container.duration or 0) / av.time_base
    if container.format.name == "avi":  # FFmpeg shortens a cut file's duration, but not its count
        promised = video.frames * _frame_seconds(video)
    if reached < promised - max(3 * _frame_seconds(video), 0.25):
        raise DataError(f"{path}: truncated: expected {promised:.2f} s, got {reached:.2f} s")
    times = np.sort(np.array(stamps)) * float(video.time_base or 0)
    return times - times[0]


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


class _Timeline:
    """A video's frames with their seconds after the first frame."""

    def __init__(self, container: InputContainer) -> None:
        self.container, self.video = container, container.streams.video[0]
        self.origin: int | None = None

    def frames(self) -> Iterator[tuple[float, av.VideoFrame]]:
        time = None
        for frame in self.container.decode(self.video):
            stamp = getattr(frame, "best_effort_timestamp", frame.pts)  # older PyAV has only pts
            if stamp is None:
                time = 0.0 if time is None else time + _frame_seconds(self.video)
            else:
                self.origin = stamp if self.origin is None else self.origin
                time = float((stamp - self.origin) * (self.video.time_base or 0))
            yield time, frame
        if time is None:
            raise _Unusable("no frame could be decoded")

    def can_seek(self) -> bool:
        # These formats have an index. In the others a seek may land past its target.
        indexed = {"avi", "matroska", "mp4"} & set(self.container.format.name.split(","))
        return bool(indexed) and self.origin is not None

    def seek(self, seconds: float) -> None:
        offset = (self.origin or 0) + int(seconds / (self.video.time_base or 1))
        self.container.seek(offset, stream=self.video)


def _nearest_frames(container: InputContainer, targets: np.ndarray) -> Iterator[av.VideoFrame]:
    timeline = _Timeline(container)
    frames = timeline.frames()
    before = after = next(frames)
    for target in targets:
        if target - after[0] > _SEEK_SECONDS and timeline.can_seek():
            timeline.seek(target - 1)  # frames just before a key frame may be stored after it
            frames = timeline.frames()
        for current in itertools.chain([after], frames):
            if current is not after:
                before, after = after, current
            if after[0] >= target:
                break
        yield (before if target - before[0] < after[0] - target else after)[1]


def _to_tensor(frame: av.VideoFrame, size: _Size) -> Tensor:
    quarter_turns = round(frame.rotation / 90)
    height, width = size[::-1] if quarter_turns % 2 else size
    rgb = frame.to_ndarray(width=width, height=height, format="rgb24", interpolation="BILINEAR")
    return torch.from_numpy(np.rot90(rgb, quarter_turns).copy()).permute(2, 0, 1)


def _frame_files(folder: Path) -> list[Path]:
    if not (files := frame_paths(folder)):
        raise DataError(f"{folder}: expected a video or a folder of images, found no image")
    return files


def _read_image(path: Path, size: _Size) -> Tensor:
    image = F.interpolate(
        read_frame(path)[None].nan_to_num(), size, mode="bilinear", antialias=True
    )
    return (255 * image[0]).round().clamp(0, 255).to(torch.uint8).expand(3, -1, -1)
