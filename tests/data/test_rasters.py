"""Scientific formats give the numbers that they store."""

import gzip

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from fastconvlstm.data import rasters
from fastconvlstm.data.files import DataError
from fastconvlstm.data.frames import read_frame, read_frames

VALUES = np.random.default_rng(0).integers(0, 100, (6, 5, 20, 24))  # T, C, H, W
BANDS, GREY = VALUES[0], VALUES[0, 0]


def assert_reads(found, expected):
    expected = torch.from_numpy(np.array(expected, np.float32))
    torch.testing.assert_close(found, expected, equal_nan=True, rtol=1e-6, atol=0)


@pytest.mark.parametrize("compression", [None, "zlib", "lzw"])
@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize(
    ("dtype", "fill", "scale"),
    [
        ("f2", -9999, 1),
        ("f4", -3.4e38, 1),
        ("f8", 9.96920997e36, 1),
        ("i2", -9999, 65535),
        ("u2", 65535, 65535),
        ("u4", 2**32 - 1, 1),
    ],
)
def test_tiffs_of_every_number_type(tmp_path, dtype, fill, scale, order, compression):
    stored = np.where(GREY == 7, fill, GREY).astype(dtype)
    tifffile.imwrite(tmp_path / "a.tif", stored, byteorder=order, compression=compression)
    expected = np.where(GREY == 7, np.nan, GREY / scale)
    assert_reads(read_frame(tmp_path / "a.tif", no_data=fill), expected[None])


@pytest.mark.parametrize("count", [2, 3, 4, 5])
@pytest.mark.parametrize("layout", ["separate", "contig", "imagej", "unstated"])
def test_bands_are_channels_and_lack_data_one_by_one(tmp_path, layout, count):
    bands = BANDS[:count].astype("f4")
    options = {
        "imagej": {"imagej": True, "metadata": {"axes": "CYX"}},
        "unstated": {"photometric": "minisblack"},
    }.get(layout, {"planarconfig": layout, "photometric": "minisblack"})
    stored = bands.transpose(1, 2, 0) if layout in ("contig", "unstated") else bands
    tifffile.imwrite(tmp_path / "a.tif", stored, **options)
    assert_reads(read_frame(tmp_path / "a.tif", no_data=7), np.where(bands == 7, np.nan, bands))


def test_a_geotiffs_overviews_are_no_frames_and_its_no_data_is_read(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        tags = [("GDAL_NODATA", "s", 0, "7", True)]
        tiff.write(GREY.astype("f8"), tile=(16, 16), extratags=tags, metadata=None)
        for step in (2, 7):
            tiff.write(GREY[::step, ::step].astype("f8"), subfiletype=1, metadata=None)
    assert_reads(read_frame(tmp_path / "a.tif"), np.where(GREY == 7, np.nan, GREY)[None])


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_tiff_is_turned_as_a_png_is(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(GREY.astype("u1")).save(tmp_path / "a.png", exif=exif)
    tags = [("Orientation", "H", 1, orientation, True)]
    tifffile.imwrite(tmp_path / "a.tif", GREY.astype("u1"), extratags=tags)
    assert torch.equal(read_frame(tmp_path / "a.tif"), read_frame(tmp_path / "a.png"))


@pytest.mark.parametrize("mode", ["P", "CMYK", "RGBA", "LA", "1"])
def test_a_tiff_that_is_a_picture_shows_its_colours(tmp_path, mode):
    image = Image.fromarray(2 * BANDS[:3].T.astype("u1")).convert(mode)
    image.save(tmp_path / "a.tif")
    image.convert("RGB").save(tmp_path / "a.png")
    assert torch.equal(read_frame(tmp_path / "a.tif"), read_frame(tmp_path / "a.png"))


def test_deep_and_shallow_pictures_keep_their_numbers(tmp_path):
    colors = BANDS[:3].astype("u2") + 1000
    pixels = np.ascontiguousarray(colors.transpose(1, 2, 0))
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(pixels))
    assert_reads(read_frame(tmp_path / "a.png"), colors / 65535)
    (tmp_path / "a.ppm").write_bytes(b"P6 24 20 4095\n" + pixels.astype(">u2").tobytes())
    assert_reads(read_frame(tmp_path / "a.ppm"), colors / 4095)
    (tmp_path / "a.pgm").write_bytes(b"P2\n# radar\n3 1\n100\n1 50 100\n")
    assert_reads(read_frame(tmp_path / "a.pgm", no_data=100), [[[0.01, 0.5, np.nan]]])
    Image.fromarray(np.array([[False, True]])).save(tmp_path / "b.png")
    assert_reads(read_frame(tmp_path / "b.png", no_data=1), [[[0, np.nan]]])


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (VALUES[:, 0], VALUES[:, :1]),
        (VALUES[:3, 0], VALUES[:3, :1]),
        (VALUES[:, :2], VALUES[:, :2]),
        (VALUES.transpose(0, 2, 3, 1), VALUES),
        (np.asfortranarray(VALUES[:, 0].astype(">f8")), VALUES[:, :1]),
    ],
)
def test_an_array_is_a_sequence(tmp_path, stored, expected):
    np.save(tmp_path / "a.npy", stored)
    assert_reads(read_frames(tmp_path / "a.npy"), expected)


def test_a_stack_is_a_sequence_but_not_a_frame(tmp_path):
    tifffile.imwrite(tmp_path / "1.tif", VALUES[:, 0].astype("f4"))
    assert_reads(read_frames(tmp_path / "1.tif"), VALUES[:, :1])
    with pytest.raises(DataError, match=r"1\.tif: expected one frame, got several"):
        read_frames(tmp_path)


@pytest.mark.parametrize("suffix", ["pgm", "png", "tif", "npy"])
def test_gzipped_frames(tmp_path, monkeypatch, suffix):
    for number, frame in enumerate(VALUES[:, 0].astype("u1"), 8):
        path = tmp_path / f"{number}.{suffix}"
        np.save(path, frame) if suffix == "npy" else Image.fromarray(frame).save(path)
        path.write_bytes(gzip.compress(path.read_bytes()))
        path = path.rename(f"{path}.gz")
    assert_reads(read_frames(tmp_path), VALUES[:, :1] / 255)
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(DataError, match=rf"13\.{suffix}\.gz: cannot be read"):
        read_frames(tmp_path)
    path.write_bytes(gzip.compress(bytes(2000)))
    monkeypatch.setattr(rasters, "MAX_BYTES", 1999)
    with pytest.raises(DataError, match="unpacks to over 1,999 bytes"):
        read_frame(path)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros(5), r"the shape \(5,\)"),
        (np.zeros((20, 30, 16, 16)), r"the shape \(20, 30, 16, 16\)"),
        (np.zeros((8, 3, 16, 3)), r"the shape \(8, 3, 16, 3\)"),
        (np.zeros((8, 8), complex), "real numbers"),
        (np.array([[{}]]), "Object arrays"),
    ],
)
def test_an_array_of_unclear_meaning_is_refused(tmp_path, array, message):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(DataError, match=rf"a\.npy.*{message}"):
        read_frames(tmp_path / "a.npy")


@pytest.mark.parametrize("share", [0.3, 0.5, 0.95])
@pytest.mark.parametrize("name", ["a.npy", "a.tif"])
def test_a_cut_sequence_is_refused(tmp_path, name, share):
    first, *others = map(Image.fromarray, VALUES[:, 0].astype("f4"))
    first.save(tmp_path / "a.tif", save_all=True, append_images=others)
    np.save(tmp_path / "a.npy", VALUES[:, 0])
    path = tmp_path / name
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(DataError, match=f"{name}: cannot be read"):
        read_frames(path)


def test_frames_with_other_bands_are_refused(tmp_path):
    np.save(tmp_path / "1.npy", BANDS[:1])
    np.save(tmp_path / "2.npy", BANDS[:2])
    with pytest.raises(DataError, match=r"2\.npy: expected 1 channels, as in 1\.npy, got 2"):
        read_frames(tmp_path)
