import io
import os
import struct
import threading
import types
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import Image

from fastconvlstm.data import rasters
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
    ("wmv", "wmv2"),
    ("avi", "mjpeg"),
]


def numbered(count):
    """Each frame shows its number in 12 black or white stripes, which survive compression."""
    bits = (np.arange(count)[:, None] >> np.arange(12)) & 1
    return np.broadcast_to(255 * bits.repeat(8, 1)[:, None], (count, *SIZE)).astype(np.uint8)


def numbers(frames):
    return ((frames[:, 0, 8, 4::8] > 127) << torch.arange(12)).sum(1).tolist()


def pixels_of(codec):
    return "yuvj420p" if codec == "mjpeg" else "yuv420p"


def sampled(clip, count):
    return numbers(read_clip(clip, count, SIZE)[0])


@pytest.mark.parametrize(("suffix", "codec"), FORMATS)
def test_frames_are_equidistant_in_every_format(tmp_path, suffix, codec):
    path = write_video(tmp_path / f"a.{suffix}", numbered(41), codec=codec, pixels=pixels_of(codec))
    frames, seconds = read_clip(path, 5, SIZE)
    assert (frames.dtype, frames.shape) == (torch.uint8, (5, 3, *SIZE))
    assert numbers(frames) == [0, 10, 20, 30, 40]
    assert seconds == pytest.approx(0.4)
    assert sampled(Clip(path, seconds=(0.4, 0.8)), 3) == [10, 15, 20]
    assert sampled(Clip(path, frame_range=(30, 41)), 3) == [30, 35, 40]


def test_a_tag_that_is_not_utf8_does_no_harm(tmp_path):
    path = write_video(tmp_path / "a.avi", numbered(5), codec="mpeg4")
    whole = path.read_bytes()
    at = whole.index(b"ISFT") + 8  # The name of the software that wrote it.
    path.write_bytes(whole[:at] + "é".encode("latin-1") + whole[at + 1 :])
    assert sampled(path, 3) == [0, 2, 4]


@pytest.mark.parametrize(("suffix", "codec"), FORMATS)
def test_long_videos_give_the_same_frames_by_seeking(tmp_path, suffix, codec):
    path = write_video(
        tmp_path / f"a.{suffix}", numbered(901), codec=codec, pixels=pixels_of(codec)
    )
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


@pytest.mark.parametrize(
    ("matrix", "stored"),
    [
        ((-1, 0, 0, 1), lambda shown: shown[:, :, ::-1]),
        ((1, 0, 0, -1), lambda shown: shown[:, ::-1]),
        ((0, 1, 1, 0), lambda shown: shown.swapaxes(1, 2)),
        ((0, -1, -1, 0), lambda shown: shown.swapaxes(1, 2)[:, ::-1, ::-1]),
    ],
)
def test_a_mirrored_video_comes_as_a_player_shows_it(tmp_path, matrix, stored):
    shown = numbered(7)
    shown[:, :4] = 0
    path = write_video(tmp_path / "a.mp4", stored(shown))
    content = bytearray(path.read_bytes())
    a, b, c, d = (entry * 2**16 for entry in matrix)
    struct.pack_into(">5i", content, content.rindex(b"tkhd") + 44, a, b, 0, c, d)
    path.write_bytes(content)
    assert np.array_equal(read_clip(path, 7, SIZE)[0][:, 0] > 127, shown > 127)


def write_tracks(path, *tracks):
    """Each track is a video file, which of its packets to copy, and its disposition."""
    with av.open(path, "w") as out:
        sources = [av.open(source) for source, _, _ in tracks]
        copies = [out.add_stream_from_template(each.streams.video[0]) for each in sources]
        for copy, (_, _, disposition) in zip(copies, tracks, strict=True):
            copy.disposition = disposition
        for source, copy, (_, kept, _) in zip(sources, copies, tracks, strict=True):
            with source:
                for packet in [each for each in source.demux() if each.size][kept]:
                    packet.stream = copy
                    out.mux(packet)
    return path


def test_the_video_is_told_from_thumbnails_and_other_tracks(tmp_path):
    main = write_video(tmp_path / "main.mp4", numbered(9))
    other = write_video(tmp_path / "other.mp4", numbered(9)[::-1])
    every, default = slice(None), av.stream.Disposition.default
    still = write_tracks(tmp_path / "a.mp4", (other, slice(1), default), (main, every, 0))
    second = write_tracks(tmp_path / "b.mkv", (other, every, 0), (main, every, default))
    assert sampled(still, 3) == sampled(second, 3) == [0, 4, 8]
    both = write_tracks(tmp_path / "c.mkv", (other, every, default), (main, every, default))
    with pytest.raises(DataError, match=r"c\.mkv.*2 video tracks"):
        read_clip(both)


def test_cover_art_that_comes_first_is_not_the_video(tmp_path):
    def box(kind, *parts):
        return struct.pack(">I4s", 8 + sum(map(len, parts)), kind) + b"".join(parts)

    Image.new("L", (8, 8)).save(png := io.BytesIO(), "PNG")
    cover = box(b"ilst", box(b"covr", box(b"data", struct.pack(">Q", 14 << 32), png.getvalue())))
    handler = box(b"hdlr", bytes(8), b"mdir", bytes(13))
    path = write_video(tmp_path / "a.mp4", numbered(9))
    media, _, index = path.read_bytes().rpartition(b"moov")
    tags = box(b"udta", box(b"meta", bytes(4), handler, cover))
    path.write_bytes(media[:-4] + box(b"moov", tags, index))
    with av.open(path) as container:
        assert container.streams.video[0].codec_context.name == "png"
    assert sampled(path, 3) == [0, 4, 8]


@pytest.mark.parametrize("codec", ["libx264", "mpeg4"])
@pytest.mark.parametrize("suffix", ["mkv", "ts"])
def test_a_copy_cut_between_key_frames_starts_at_the_next(tmp_path, suffix, codec):
    coding = {"bf": "0", "sc_threshold": "0" if codec == "libx264" else "1000000000"}
    whole = write_video(tmp_path / "whole.ts", numbered(46), codec=codec, coding=coding)
    path = write_tracks(tmp_path / f"cut.{suffix}", (whole, slice(5, None), 0))
    assert sampled(path, 5) == [25, 30, 35, 40, 45]


@pytest.mark.parametrize("codec", ["libx264", "mpeg4"])
def test_an_avi_with_reordered_frames_is_counted_as_shown(tmp_path, codec):
    coding = {"bf": "3", "x264-params": "b-adapt=0"}
    path = write_video(tmp_path / "a.avi", numbered(50), codec=codec, coding=coding)
    assert sampled(Clip(path, frame_range=(16, 23)), 8) == [*range(16, 24)]
    assert sampled(path, 8) == [*range(0, 50, 7)]


def test_recordings_joined_end_to_end_are_one_video(tmp_path):
    parts = [
        write_video(tmp_path / f"{first}.mpg", numbered(41)[first:][:21], codec="mpeg2video")
        for first in (0, 21)
    ]
    (tmp_path / "a.mpg").write_bytes(b"".join(part.read_bytes() for part in parts))
    assert sampled(tmp_path / "a.mpg", 5) == [0, 10, 20, 30, 40]


@pytest.mark.parametrize("kind", ["tif", "png", "npy", "mkv"])
def test_depths_are_stretched_over_the_whole_clip(tmp_path, kind):
    depths = np.full((6, *SIZE), 1600, np.uint16)
    depths[1:, 0, :2] = 1436
    depths[5, 0, 0] = 1395
    path = tmp_path / f"a.{kind}"
    if kind == "npy":
        np.save(path, depths * 1e-9)
    elif kind == "mkv":
        write_video(path, depths, codec="ffv1", pixels="gray16le")
    else:
        path = tmp_path
        for index, frame in enumerate(depths if kind == "png" else np.float32(depths / 1000)):
            Image.fromarray(frame).save(tmp_path / f"{index}.{kind}")
    frames = read_clip(path, 6, SIZE)[0]
    assert frames[[0, 1, 5], 0, 0, :3].tolist() == [[255, 255, 255], [51, 51, 255], [0, 51, 255]]
    assert torch.equal(torch.stack([frame for _, frame in stream_frames(path, SIZE)]), frames)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (np.uint16([10, 20, 30, 30, 40]) * 257, [10, 20, 30, 30, 40]),
        (np.float32([10, 20, 30, 30, 40]) / 255, [10, 20, 30, 30, 40]),
        ([-9999, 1, 2, np.nan, 6], [0, 0, 51, 0, 255]),
        ([1e20, 1, 2, np.nan, 6], [255, 0, 51, 0, 255]),
    ],
)
def test_bytes_in_a_deeper_type_are_kept_and_a_fill_flattens_nothing(tmp_path, values, expected):
    np.save(tmp_path / "a.npy", np.array([values]))
    assert read_clip(tmp_path / "a.npy", 1, (1, 5))[0][0, 0, 0].tolist() == expected


def test_bands_are_not_taken_for_colours(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros((3, *SIZE, 2)))
    with pytest.raises(DataError, match=r"a\.npy: expected grey or RGB frames, got 2 bands"):
        read_clip(tmp_path / "a.npy")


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


@pytest.mark.parametrize("share", [0.02, 0.5, 0.93])
@pytest.mark.parametrize(
    ("suffix", "options"),
    [
        ("mp4", {}),
        ("mp4", {"movflags": "faststart"}),
        ("mp4", {"movflags": "frag_keyframe+empty_moov"}),
        ("avi", {}),
        ("mkv", {}),
        ("flv", {}),
        ("wmv", {"codec": "wmv2"}),
        ("ivf", {"codec": "libvpx"}),
        ("mxf", {"codec": "mpeg2video"}),
    ],
)
def test_a_truncated_video_is_refused_by_name(tmp_path, suffix, options, share):
    noise = np.random.default_rng(0).integers(0, 256, (10, 128, 128), dtype=np.uint8)
    path = write_video(tmp_path / f"cut.{suffix}", noise, **options)
    assert len(list(stream_frames(path, SIZE))) == 10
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
    monkeypatch.setattr(rasters, "MAX_PIXELS", 1000)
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


@pytest.mark.parametrize("suffix", ["avi", "mkv", "flv"])
def test_a_file_that_was_written_to_a_pipe_states_no_length(tmp_path, suffix):
    chunks = []
    pipe = types.SimpleNamespace(name=f"a.{suffix}", write=lambda data: chunks.append(bytes(data)))
    write_tracks(
        pipe, (write_video(tmp_path / pipe.name, numbered(9), coding={"bf": "0"}), slice(None), 0)
    )
    (tmp_path / pipe.name).write_bytes(b"".join(chunks))
    assert sampled(tmp_path / pipe.name, 3) == [0, 4, 8]


def test_a_clip_needs_a_frame(tmp_path):
    with pytest.raises(ValueError, match="frames: expected at least 1"):
        read_clip(tmp_path, frames=0)
