"""When each frame of a video is shown, and how to get the frames at given times."""

import itertools
from collections.abc import Iterator

import av
import numpy as np

from fastconvlstm.data.containers import frame_seconds

_SEEK_SECONDS = 10.0  # across a shorter gap, decoding on is cheaper than going back to a key frame
_JITTER_SECONDS = 0.5  # FFmpeg estimates the stamps that MPEG leaves out, and may be frames off


class Timeline:
    """A video's frames, with their seconds after the first frame that can be decoded.

    Attributes:
        is_indexed: Whether the container knows when each frame is shown, and can seek to it.
            Otherwise only decoding from the start tells.
    """

    def __init__(self, video: av.VideoStream) -> None:
        self.video, self.tick = video, float(video.time_base or 0)
        formats = set(video.container.format.name.split(","))
        # These two stamp frames in the order of storage, which B-frames make another order.
        self.has_stamps = not (formats & {"asf", "avi"} and video.codec_context.has_b_frames)
        self.is_indexed = self.has_stamps and bool(formats & {"avi", "matroska", "mp4"})
        self.origin: int | None = None

    def frames(self) -> Iterator[tuple[float, av.VideoFrame]]:
        packets = self.video.container.demux(self.video)  # type: ignore[attr-defined]
        # After a cut, the frames before the first key frame lack what they are predicted from.
        packets = itertools.dropwhile(lambda packet: not packet.is_keyframe, packets)
        time = None
        for frame in (frame for packet in packets for frame in packet.decode()):
            stamp = getattr(frame, "best_effort_timestamp", frame.pts)  # older PyAV has only pts
            following = 0.0 if time is None else time + frame_seconds(self.video)
            if stamp is None or not self.has_stamps:
                time = following
            else:
                shown = (stamp - (self.origin or 0)) * self.tick
                # Where recordings were joined end to end, the clock starts again.
                is_rewound = not self.is_indexed and shown < following - _JITTER_SECONDS
                if self.origin is None or is_rewound:
                    self.origin = stamp - round(following / self.tick)
                time = max((stamp - self.origin) * self.tick, time or 0.0)
            yield time, frame
        if time is None:
            raise ValueError("no frame could be decoded")

    def times(self, stamps: list[int | None], last_second: float, last_frame: float) -> np.ndarray:
        """Each frame's time, at least until both bounds are passed. `stamps` are the packets'."""
        times = []
        for time, _ in self.frames():
            if self.is_indexed and self.origin is not None and None not in stamps:
                ticks = np.sort(np.array(stamps)) - self.origin
                return np.concatenate([[0], ticks[ticks > 0]]) * self.tick
            times.append(time)
            if time > last_second or len(times) > last_frame:
                break
        return np.array(times)

    def nearest(self, targets: np.ndarray) -> Iterator[av.VideoFrame]:
        """The frame nearest to each of the rising times `targets`."""
        frames = self.frames()
        before = after = next(frames)
        for target in targets:
            if target - after[0] > _SEEK_SECONDS and self.is_indexed and self.origin is not None:
                # Frames shown just before a key frame may be stored after it.
                stamp = self.origin + int((target - 1) / self.tick)
                self.video.container.seek(stamp, stream=self.video)  # type: ignore[attr-defined]
                frames = self.frames()
            for current in itertools.chain([after], frames):
                if current is not after:
                    before, after = after, current
                if after[0] >= target:
                    break
            yield (before if target - before[0] < after[0] - target else after)[1]
