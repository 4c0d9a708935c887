import io
import os
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from fastconvlstm.data import video
from fastconvlstm.data.clips import Clip
from fastconvlstm.data.files import DataError
from fastconvlstm.data.video import read_clip, stream_frames
from tests.data.samples import write_video

SIZE = (16, 96)
FORMATS = [
    ("mp4", "libx264"),
    ("mov", "mpeg4"),
    ("avi", "mpeg4"),
    ("avi", "libx264"),
    ("mkv", "libx264"),
    ("webm", "libvpx-vp9"),
    ("flv", "flv"),
    ("ts", "libx264"),
    ("mpg", "mpeg2video"),
    ("h264", "libx264"),
]


def numbered(count):
    """Each frame shows its number in 12 black or white stripes, which survive compression."""
    bits = (np.arange(count)[:, None] >> np.arange(12)) & 1
    return np.broadcast_to(255 * bits.repeat(8, 1)[:, None], (count, *SIZE)).astype(np.uint8)


def numbers(frames):
    return ((frames[:, 0, 8, 4::8] > 127) << torch.arange(12)).sum(1).tolist()


def sampled(clip, count):
    return numbers(read_clip(clip, count, SIZE)[0])


@pytest.mark.parametrize(("suffix", "codec"), FORMATS)
def test_frames_are_equidistant_in_every_format(tmp_path, suffix, codec):
    path = write_video(tmp_path / f"a.{suffix}", numbered(41), codec=codec)
    frames, seconds = read_clip(path, 5, SIZE)
    assert (frames.dtype, frames.shape) == (torch.uint8, (5, 3, *SIZE))
    assert numbers(frames) == [0, 10, 20, 30, 40]
    assert seconds == pytest.approx(0.4)
    assert sampled(Clip(path, seconds=(0.4, 0.8)), 3) == [10, 15, 20]
    assert sampled(Clip(path, frame_range=(30, 41)), 3) == [30, 35, 40]


@pytest.mark.parametrize(("suffix", "codec"), FORMATS)
def test_long_videos_give_the_same_frames_by_seeking(tmp_path, suffix, codec):
    path = write_video(tmp_path / f"a.{suffix}", numbered(901), codec=codec)
    assert sampled(path, 4) == [0, 300, 600, 900]
    assert sampled(Clip(path, seconds=(23.96, 24.04)), 3) == [599, 600, 601]


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_a_variable_rate_is_sampled_by_time(tmp_path, suffix):
    times = [*np.arange(20) * 0.05, 1.0, 1.5, 2.0]
    path = write_video(tmp_path / f"a.{suffix}", numbered(23), times=times)
    assert sampled(path, 5) == [0, 10, 20, 21, 22]


@pytest.mark.parametrize(("count", "expected"), [(1, [0] * 6), (3, [0, 0, 1, 1, 2, 2])])
def test_a_short_clip_repeats_frames(tmp_path, count, expected):
    assert sampled(write_video(tmp_path / "a.mp4", numbered(count)), 6) == expected


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_a_rotated_video_comes_upright(tmp_path, turns):
    stored = np.rot90(numbered(7), -turns, axes=(1, 2))
    assert sampled(write_video(tmp_path / "a.mp4", stored, rotation=90 * turns), 3) == [0, 3, 6]


def test_grey_and_colour_come_as_rgb(tmp_path):
    grey = write_video(
        tmp_path / "a.mkv", np.full((2, 9, 7), 90, np.uint8), codec="ffv1", pixels="gray"
    )
    red = write_video(tmp_path / "b.mp4", np.full((2, 16, 16, 3), (200, 20, 60), np.uint8))
    for path, color in ((grey, [90, 90, 90]), (red, [200, 20, 60])):
        assert read_clip(path, 1, (4, 4))[0][0, :, 0, 0].tolist() == pytest.approx(color, abs=3)


@pytest.mark.parametrize("name", ["take 1: ü [%03d].MP4", "-x.mp4", "really an mp4.avi", "bare"])
def test_odd_names(tmp_path, monkeypatch, name):
    write_video(tmp_path / "a.mp4", numbered(3)).rename(tmp_path / name)
    monkeypatch.chdir(tmp_path)
    assert sampled(name, 3) == [0, 1, 2]


def test_an_animated_gif(tmp_path):
    first, *others = map(Image.fromarray, numbered(9))
    first.save(tmp_path / "a.gif", save_all=True, append_images=others, duration=100)
    assert sampled(tmp_path / "a.gif", 3) == [0, 4, 8]


def test_a_folder_of_frames(tmp_path):
    for index, image in enumerate(numbered(13)):
        Image.fromarray(image).save(tmp_path / f"frame{index}.png")
    assert sampled(tmp_path, 4) == [0, 4, 8, 12]
    assert sampled(Clip(tmp_path, frame_range=(9, 11)), 3) == [9, 10, 11]
    assert numbers(torch.stack([frame for _, frame in stream_frames(tmp_path, SIZE)])) == [
        *range(13)
    ]
    with pytest.raises(DataError, match="no frame rate"):
        read_clip(Clip(tmp_path, seconds=(0, 1)))


@pytest.mark.parametrize("share", [0.02, 0.5, 0.8])
@pytest.mark.parametrize(
    ("suffix", "options"),
    [("mp4", {}), ("mp4", {"movflags": "faststart"}), ("avi", {}), ("mkv", {}), ("flv", {})],
)
def test_a_truncated_video_is_refused_by_name(tmp_path, suffix, options, share):
    noise = np.random.default_rng(0).integers(0, 256, (50, 48, 48), dtype=np.uint8)
    path = write_video(tmp_path / f"cut.{suffix}", noise, **options)
    os.truncate(path, int(share * path.stat().st_size))
    with pytest.raises(DataError, match=f"cut.{suffix}"):
        read_clip(path)
    with pytest.raises(DataError, match=f"cut.{suffix}"):
        next(stream_frames(path))


@pytest.mark.parametrize("content", [None, b"", b"not a video"])
def test_what_is_no_video_is_refused_by_name(tmp_path, content):
    if content is not None:
        (tmp_path / "a.mp4").write_bytes(content)
    with pytest.raises(DataError, match=r"a\.mp4"):
        read_clip(tmp_path / "a.mp4")


def test_a_playlist_cannot_open_other_files(tmp_path, monkeypatch):
    write_video(tmp_path / "private.mp4", numbered(3))
    (tmp_path / "a.mp4").write_text("ffconcat version 1.0\nfile private.mp4\n")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(DataError, match=r"a\.mp4"):
        read_clip(Path("a.mp4"))


def test_oversized_frames_are_refused(tmp_path, monkeypatch):
    (tmp_path / "huge.y4m").write_bytes(b"YUV4MPEG2 W10000 H10000 F25:1 C420\nFRAME\n" + bytes(99))
    with pytest.raises(DataError, match=r"huge\.y4m.*10000x10000 is over"):
        read_clip(tmp_path / "huge.y4m")
    monkeypatch.setattr(video, "MAX_PIXELS", 1000)
    with pytest.raises(DataError, match=r"a\.mp4"):
        read_clip(write_video(tmp_path / "a.mp4", numbered(3)))


@pytest.mark.parametrize(
    "segment", [{"seconds": (5, 6)}, {"seconds": (0, 40)}, {"frame_range": (3, 60)}]
)
def test_a_segment_must_lie_in_its_video(tmp_path, segment):
    with pytest.raises(DataError, match="expected a segment within"):
        read_clip(Clip(write_video(tmp_path / "a.mp4", numbered(50)), **segment))


def test_a_stream_from_a_pipe_is_paced_by_time(tmp_path):
    content = write_video(tmp_path / "a.nut", numbered(20)).read_bytes()
    reading, writing = os.pipe()
    feeder = threading.Thread(target=lambda: (os.write(writing, content), os.close(writing)))
    feeder.start()
    with io.FileIO(reading) as pipe:
        times, frames = zip(*stream_frames(io.BufferedReader(pipe), SIZE, 0.2), strict=True)
    feeder.join()
    assert times == pytest.approx([0, 0.2, 0.4, 0.6])
    assert numbers(torch.stack(frames)) == [0, 5, 10, 15]


def test_a_clip_needs_a_frame(tmp_path):
    with pytest.raises(ValueError, match="frames: expected at least 1"):
        read_clip(tmp_path, frames=0)
