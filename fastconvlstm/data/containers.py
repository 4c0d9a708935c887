"""Opens a video with FFmpeg, picks its track, and refuses a file that was cut short."""

import contextlib
import os
import struct
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import av
from av.container import Container
from av.stream import Disposition

from fastconvlstm.data import rasters
from fastconvlstm.data.files import DataError, check_file

_STILLS = Disposition.attached_pic | Disposition.timed_thumbnails | Disposition.still_image
_ASF_FILE_PROPERTIES = uuid.UUID("8cabdca1-a947-11cf-8ee4-00c00c205365").bytes_le
_MATROSKA_SEGMENT = bytes.fromhex("18538067")
# Older PyAV refuses tags that are not UTF-8, unless it gets an argument that newer PyAV lacks.
_LENIENT_TAGS: dict[str, Any] = (
    {"metadata_errors": "ignore"} if hasattr(Container, "metadata_errors") else {}
)


@contextlib.contextmanager
def open_video(source: Path | BinaryIO) -> Iterator[av.VideoStream]:
    """Gives the video track. What goes wrong while it is open becomes a DataError with its name."""
    name = source if isinstance(source, Path) else getattr(source, "name", "the stream")
    # FFmpeg gets an open file and no protocols, so neither a file's name nor a playlist inside it
    # can make it fetch anything.
    options = {
        "protocol_whitelist": "none",
        "max_pixels": str(rasters.MAX_PIXELS),
        "flv_full_metadata": "1",
    }
    try:
        with contextlib.ExitStack() as stack:
            if isinstance(source, Path):
                check_file(source)
                source = stack.enter_context(source.open("rb"))
            container = av.open(source, "r", options=options, **_LENIENT_TAGS)
            video = _main_track(stack.enter_context(container).streams.video)
            rasters.check_size(video.codec_context.width, video.codec_context.height)
            yield video
    except DataError:
        raise
    except (av.FFmpegError, OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise DataError(f"{name}: expected a whole, readable video: {reason}") from None


def frame_seconds(video: av.VideoStream) -> float:
    return 1 / float(video.average_rate or video.guessed_rate or 25)


def packet_stamps(path: Path) -> list[int | None]:
    """Each frame's time stamp, in the order of storage. Nothing is decoded.

    Raises:
        DataError: If the file has fewer bytes, or lasts less long, than it states.
    """
    with open_video(path) as video:
        container = video.container
        stated, size = _stated_bytes(path, container.format.name), path.stat().st_size
        if container.format.name == "flv":
            stated = int(container.metadata.get("filesize", 0))
        if size < stated:
            raise DataError(f"{path}: truncated: expected {stated:,} bytes, got {size:,}")
        stamps: list[int | None] = []
        reached = 0.0
        for packet in container.demux():  # type: ignore[attr-defined]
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
            raise ValueError("it has no frames")
        promised = (container.duration or 0) / av.time_base  # type: ignore[attr-defined]
        # IVF counts frames. Another container's duration may include a pause after the last one.
        period = frame_seconds(video)
        slack = period / 2 if container.format.name == "ivf" else max(3 * period, 0.25)
        is_estimate = None in stamps or container.format.name == "avi"
        if not is_estimate and reached < promised - slack:
            raise DataError(f"{path}: truncated: expected {promised:.2f} s, got {reached:.2f} s")
    return stamps


def _main_track(tracks: tuple[av.VideoStream, ...]) -> av.VideoStream:
    videos = [each for each in tracks if each.codec_context and not each.disposition & _STILLS]
    videos = [each for each in videos if each.frames != 1] or videos
    videos = [each for each in videos if each.disposition & Disposition.default] or videos
    if not videos:
        raise ValueError("it has no video stream that FFmpeg can decode")
    if len(videos) > 1:
        raise ValueError(
            f"it has {len(videos)} video tracks, and no single default; copy one to a file of "
            "its own, as `ffmpeg -i IN -map 0:v:0 -c copy OUT` does"
        )
    return videos[0]


def _stated_bytes(path: Path, format_name: str) -> int:
    """The length in a file's header, or 0. FFmpeg reads it, but does not pass it on."""
    with path.open("rb") as file:
        if format_name == "avi" or "mp4" in format_name:
            return _end_of_chunks(file, is_riff=format_name == "avi")
        head = file.read(2**16)
    if format_name == "asf" and (at := head.find(_ASF_FILE_PROPERTIES)) >= 0:
        return int.from_bytes(head[at + 40 : at + 48], "little")
    if format_name == "mxf":  # The header gives the footer's place, after a length of 1 to 9 bytes.
        at = 17 + (head[16] - 128 if head[16] > 128 else 0)
        return int.from_bytes(head[at + 24 : at + 32], "big")
    if "matroska" in format_name and (at := head.find(_MATROSKA_SEGMENT) + 4) >= 4:
        width = 9 - head[at].bit_length()  # The leading zeros of a size give its width in bytes.
        unknown = 2 ** (7 * width) - 1
        size = int.from_bytes(head[at : at + width], "big") & unknown
        return 0 if size == unknown else at + width + size
    return 0


def _end_of_chunks(file: BinaryIO, is_riff: bool) -> int:
    """Where an AVI's or MP4's last chunk of video ends. Cameras may append anything after it."""
    end = start = 0
    while len(header := file.read(16)) == 16:
        if is_riff:
            kind, size = struct.unpack_from("<4sI", header)
        else:
            size, kind, long_size = struct.unpack(">I4sq", header)
            size = long_size if size == 1 else size
        if size < 8 or size == 2**32 - 1:  # A writer to a pipe leaves the size open.
            break
        start += size + 8 * is_riff
        end = start if kind in (b"RIFF", b"mdat", b"moof", b"moov") else end
        file.seek(min(start, os.fstat(file.fileno()).st_size))
    return end
