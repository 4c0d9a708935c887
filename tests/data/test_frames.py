import numpy as np
import pytest
import torch
from PIL import Image

from fastconvlstm.data import rasters
from fastconvlstm.data.files import DataError, DataWarning
from fastconvlstm.data.frame_files import frame_clips
from fastconvlstm.data.frames import read_frame, read_frames, share_color_scale

LEVELS = np.arange(48, dtype=np.uint8).reshape(6, 8) * 5
NOISE = np.random.default_rng(0).integers(0, 256, (40, 40, 3), dtype=np.uint8)
RED_SCALE = [level for index in range(255) for level in (255, 255 - index, 255 - index)] + [0] * 3


def save(path, values, palette=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(values)
    if palette:
        image.putpalette(palette)
        options["optimize"] = False
    image.save(path, **options)
    return path


def scaled(values, full_scale=255):
    return torch.from_numpy(np.atleast_3d(values).astype(np.float32) / full_scale).permute(2, 0, 1)


def test_frames_come_in_natural_order_and_stray_files_are_named(tmp_path):
    for name, level in {"frame10.png": 30, "Frame2.PNG": 20, "frame1.bmp": 10}.items():
        save(tmp_path / name, np.full((4, 4), level, np.uint8))
    for name in ("notes.txt", "Thumbs.db", "._frame1.png", ".DS_Store"):
        (tmp_path / name).write_text("not a frame")
    (tmp_path / "frame3.png").mkdir()
    save(tmp_path / "cover.png", LEVELS)
    with pytest.warns(DataWarning, match=r"skipped.*: cover\.png, notes\.txt$"):
        assert (read_frames(tmp_path)[:, 0, 0, 0] * 255).round().tolist() == [10, 20, 30]


@pytest.mark.parametrize("suffix", ["png", "gif", "bmp", "tif", "pgm", "webp"])
def test_a_grey_picture_reads_the_same_in_every_format(tmp_path, suffix):
    path = save(tmp_path / f"a.{suffix}", LEVELS, lossless=True)
    assert torch.equal(read_frame(path), scaled(LEVELS))


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
def test_16_bit_images_keep_every_bit(tmp_path, suffix):
    values = np.array([[0, 1, 256], [257, 40000, 65535]], np.uint16)
    path = save(tmp_path / f"a.{suffix}", values)
    assert torch.equal(read_frame(path), scaled(values, 65535))
    assert read_frame(path, no_data=65535).isnan().flatten().tolist() == [False] * 5 + [True]


def test_float_images_keep_their_values_and_mark_the_unusable(tmp_path):
    path = save(tmp_path / "a.tif", np.array([[-2.5, 300, -999.9, np.inf]], np.float32))
    expected = torch.tensor([[[-2.5, 300, torch.nan, torch.nan]]])
    torch.testing.assert_close(read_frame(path, no_data=-999.9), expected, equal_nan=True)


def test_a_palette_gives_colours_or_indices_and_no_data_is_an_index(tmp_path):
    path = save(tmp_path / "a.gif", np.array([[0, 100, 255]], np.uint8), RED_SCALE)
    assert (read_frame(path)[:, 0, 1] * 255).round().tolist() == [255, 155, 155]
    assert (read_frame(path, indices=True) * 255).round().tolist() == [[[0, 100, 255]]]
    for indices in (False, True):
        missing = read_frame(path, no_data=255, indices=indices).isnan()
        assert missing.all(0).tolist() == missing.any(0).tolist() == [[False, False, True]]
    with pytest.raises(DataError, match=r"a\.gif.*no_data cannot be 65535"):
        read_frame(path, no_data=65535)


def test_only_one_smooth_palette_counts_as_a_colour_scale(tmp_path):
    radar = [save(tmp_path / f"radar{index}.gif", LEVELS + index, RED_SCALE) for index in (1, 2)]
    other_scale = save(tmp_path / "other.gif", LEVELS, RED_SCALE[::-1])
    photo = save(tmp_path / "photo.gif", NOISE)
    logo = save(tmp_path / "logo.gif", LEVELS % 2, [255, 0, 0, 0, 0, 255] + [0] * 762)
    assert share_color_scale(radar)
    for paths in ([*radar, other_scale], [photo], [logo], [save(tmp_path / "a.png", LEVELS)], []):
        assert not share_color_scale(paths)


def test_transparency_is_black_and_a_rotation_tag_is_followed(tmp_path):
    path = save(tmp_path / "a.png", np.array([[[255, 0, 0, 255], [9, 99, 9, 0]]], np.uint8))
    assert read_frame(path)[:, 0].T.tolist() == [[1, 0, 0], [0, 0, 0]]
    exif = Image.Exif()
    exif[0x0112] = 6  # Turn clockwise.
    path = save(tmp_path / "b.png", LEVELS, exif=exif)
    assert torch.equal(read_frame(path), scaled(np.rot90(LEVELS, -1)))


def test_a_grey_frame_among_colour_frames_gets_three_channels(tmp_path):
    save(tmp_path / "1.png", NOISE[..., 0])
    save(tmp_path / "2.png", NOISE)
    expected = torch.stack([scaled(NOISE[..., [0, 0, 0]]), scaled(NOISE)])
    assert torch.equal(read_frames(tmp_path), expected)


def test_mixed_sizes_are_refused_by_name_unless_a_size_is_given(tmp_path):
    save(tmp_path / "1.png", LEVELS)
    save(tmp_path / "2.png", LEVELS.repeat(2, 0).repeat(2, 1))
    with pytest.raises(DataError, match=r"2\.png: expected 8x6 pixels, as in 1\.png, got 16x12"):
        read_frames(tmp_path, max_side=8)
    torch.testing.assert_close(
        read_frames(tmp_path, size=(6, 8)), scaled(LEVELS).repeat(2, 1, 1, 1)
    )


def test_shrinking_keeps_no_data_out_of_the_means(tmp_path):
    save(tmp_path / "1.png", np.array([[10, 255, 255, 255], [20, 30, 255, 40]], np.uint8))
    clip = read_frames(tmp_path, max_side=3, no_data=255) * 255
    torch.testing.assert_close(clip, torch.tensor([[[[20, torch.nan]]]]), equal_nan=True)


@pytest.mark.parametrize("suffix", ["png", "gif", "jpg", "bmp", "tif", "ppm", "webp"])
@pytest.mark.parametrize("share", [0, 0.003, 0.6])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_truncated_file_is_refused_by_name(tmp_path, suffix, share):
    path = save(tmp_path / f"cut.{suffix}", NOISE)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(DataError, match=rf"cut\.{suffix}: "):
        read_frames(tmp_path)


def test_animations_huge_images_and_empty_folders_are_refused(tmp_path, monkeypatch):
    with pytest.raises(DataError, match="expected images"):
        read_frames(tmp_path)
    with pytest.raises(DataError, match="expected a folder of frames, found nothing"):
        read_frames(tmp_path / "absent")
    path = save(tmp_path / "a.gif", LEVELS, save_all=True, append_images=[Image.new("L", (8, 6))])
    with pytest.raises(DataError, match="several frames"):
        read_frame(path)
    monkeypatch.setattr(rasters, "MAX_PIXELS", 47)
    with pytest.raises(DataError, match="8x6 is over 47 pixels"):
        read_frame(save(tmp_path / "b.png", LEVELS))


def test_clips_are_found_at_any_depth_and_once(tmp_path):
    for name in ("day10", "day9/camera", "__MACOSX/day10", ".cache"):
        save(tmp_path / name / "1.png", LEVELS)
    (tmp_path / "day9" / "loop").symlink_to(tmp_path)
    assert frame_clips(tmp_path) == [tmp_path / "day9" / "camera", tmp_path / "day10"]
    assert frame_clips(tmp_path / "day10") == [tmp_path / "day10"]


def test_a_path_may_be_a_string(tmp_path):
    save(tmp_path / "1.png", LEVELS)
    assert torch.equal(read_frames(str(tmp_path))[0], read_frame(str(tmp_path / "1.png")))
