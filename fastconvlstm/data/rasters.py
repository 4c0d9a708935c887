"""Decodes an image or array file to the numbers that it stores, each format by its own library."""

import gzip
import io
import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

import imagecodecs
import netpbmfile
import numpy as np
import tifffile
from PIL import ExifTags, Image, ImageOps

from fastconvlstm.data.files import DataError, check_file

MAX_PIXELS = 8192 * 8192
MAX_BYTES = 2**31  # of one file, and of what it unpacks to
# Left to itself, Pillow would hand a misnamed file to any of its plugins.
_PILLOW_FORMATS = ("BMP", "GIF", "JPEG", "PNG", "TIFF", "WEBP")


@dataclass(frozen=True)
class Raster:
    """One frame, upright.

    Attributes:
        stored: (H, W, C), the numbers in the file.
        full_scale: The number that stands for white, or 1 for measurements.
        is_color: Whether the channels make one colour, and are not separate bands.
        shown: The picture, where a palette or transparency makes it differ from `stored`.
        palette: Red, green and blue for each index, if `stored` holds indices.
        no_data: The value that the file declares to mean no data.
    """

    stored: np.ndarray
    full_scale: float = 1
    is_color: bool = False
    shown: np.ndarray | None = None
    palette: tuple[int, ...] | None = None
    no_data: float | None = None


def decode(path: Path, *, as_sequence: bool = False) -> list[Raster]:
    """Gives the frames in a file. `as_sequence` says that the file is meant to be a whole clip."""
    check_file(path, MAX_BYTES)
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            content = b"".join(_chunks(file))
        if content.startswith(np.lib.format.MAGIC_PREFIX):
            return _decode_npy(content, as_sequence)
        if content.startswith((b"II", b"MM")):
            return _decode_tiff(content)
        return [_decode_netpbm(content) if content.startswith(b"P") else _decode_picture(content)]
    except Exception as error:  # Damaged files raise many kinds of error in the decoders.
        raise DataError(f"{path}: cannot be read as a frame: {error}") from error


def reorient(pixels: np.ndarray, transpose: bool, mirror: bool, flip: bool) -> np.ndarray:
    """Transposes (H, W, C), then mirrors it left to right, then flips it top to bottom."""
    pixels = pixels.swapaxes(0, 1) if transpose else pixels
    return pixels[:: -1 if flip else 1, :: -1 if mirror else 1]


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(f"{width}x{height} is over {MAX_PIXELS:,} pixels")


def _chunks(file: IO[bytes] | gzip.GzipFile) -> Iterator[bytes]:
    while chunk := file.read(2**24):
        if file.tell() > MAX_BYTES:
            raise ValueError(f"it unpacks to over {MAX_BYTES:,} bytes")
        yield chunk


def _decode_npy(content: bytes, as_sequence: bool) -> list[Raster]:
    array = np.load(io.BytesIO(content), allow_pickle=False)
    axes = {2: "YX", 3: "TYX"}.get(array.ndim)
    if array.ndim in (3, 4):
        time = "T" * (array.ndim - 3)
        is_first, is_last = array.shape[-3] <= 4, _ends_in_channels(array.shape)
        if is_last and not (is_first and time):
            axes = time + "YXC"
        elif is_first and not is_last and (time or not as_sequence):
            axes = time + "CYX"
    if axes is None:
        raise ValueError(
            "expected (H, W), (T, H, W), or either with up to 4 channels before H or up to 16 "
            f"after W, got the shape {array.shape}"
        )
    frames = _as_frames(array, axes)
    is_color = array.dtype == np.uint8 and frames.shape[3] == 3
    return [Raster(frame, _full_scale(array, 8 * array.itemsize), is_color) for frame in frames]


def _decode_tiff(content: bytes) -> list[Raster]:
    with tifffile.TiffFile(io.BytesIO(content)) as tiff:
        _check_whole_tiff(tiff, content)
        images = [each for each in tiff.series if not each.keyframe.subfiletype & 0b101]
        if len(images) != 1:  # Overviews and masks, which those two bits mark, do not count.
            raise ValueError(f"it holds {len(images)} images; save each as a file of its own")
        series, page = images[0], images[0].keyframe
        check_size(page.imagewidth, page.imagelength)
        if series.nbytes > MAX_BYTES:
            raise ValueError(f"it unpacks to over {MAX_BYTES:,} bytes")
        no_data = float(page.tags["GDAL_NODATA"].value) if "GDAL_NODATA" in page.tags else None
        is_plain = page.photometric in (tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.RGB)
        has_alpha = any(page.extrasamples) and page.samplesperpixel <= 4
        if page.bitspersample <= 8 and (has_alpha or not is_plain) and len(series) == 1:
            return [replace(_decode_picture(content), no_data=no_data)]
        if not is_plain and page.photometric != tifffile.PHOTOMETRIC.MINISWHITE:
            raise ValueError(f"expected grey, RGB or bands, got {page.photometric!r}")
        # Unless told otherwise, tifffile writes an array (H, W, C) as H pages.
        is_channels_last = series.axes == "QYX" and _ends_in_channels(series.shape)
        frames = _as_frames(series.asarray(), "YXC" if is_channels_last else series.axes)
        orientation = page.tags.valueof("Orientation", 1)
    is_color = page.photometric == tifffile.PHOTOMETRIC.RGB and frames.dtype.kind == "u"
    full_scale = _full_scale(frames, page.bitspersample)
    return [
        Raster(_upright(frame, orientation), full_scale, is_color, no_data=no_data)
        for frame in frames
    ]


def _check_whole_tiff(tiff: tifffile.TiffFile, content: bytes) -> None:
    """tifffile only logs that pages or strips are missing."""
    last_link = tiff.pages.next_page_offset or 0
    (next_page,) = struct.unpack_from(tiff.tiff.offsetformat, content, last_link)
    strips = (zip(page.dataoffsets, page.databytecounts, strict=True) for page in tiff.pages)
    if next_page or any(sum(strip) > len(content) for each in strips for strip in each):
        raise ValueError("it is truncated")


def _decode_netpbm(content: bytes) -> Raster:
    with netpbmfile.NetpbmFile(io.BytesIO(content)) as image:
        check_size(image.width, image.height)
        if image.magicnumber not in ("P2", "P3", "P5", "P6") or image.frames > 1:
            raise ValueError("expected one PGM or PPM image")
        stored = image.asarray().reshape(image.height, image.width, image.depth)
        return Raster(stored, image.maxval, is_color=True)


def _decode_picture(content: bytes) -> Raster:
    with Image.open(io.BytesIO(content), formats=_PILLOW_FORMATS) as image:
        check_size(image.width, image.height)
        # The further images of a camera's JPEG or of a TIFF are previews.
        if getattr(image, "is_animated", False) and image.format not in ("MPO", "TIFF"):
            raise ValueError("it holds several frames; save each as a file of its own")
        bits = content[24] if image.format == "PNG" else 8  # where a PNG's header has its depth
        if bits == 16:  # Pillow would drop the low byte of colours.
            orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
            stored = _upright(np.atleast_3d(imagecodecs.png_decode(content)), orientation)
            return _over_black(stored, 65535)
        upright = ImageOps.exif_transpose(image)
    colors = np.asarray(upright.convert("RGBA" if upright.has_transparency_data else "RGB"))
    if upright.mode == "P":
        indices, palette = np.atleast_3d(np.asarray(upright)), tuple(upright.getpalette() or ())
        shown = _over_black(colors, 255).shown
        return Raster(indices, 255, True, colors if shown is None else shown, palette)
    full_scale = 2**bits - 1
    return _over_black(colors // (255 // full_scale), full_scale)


def _over_black(pixels: np.ndarray, full_scale: int) -> Raster:
    """`pixels` is grey or RGB, with or without alpha."""
    if pixels.shape[2] in (1, 3):
        return Raster(pixels, full_scale, is_color=True)
    colors, alpha = pixels[..., :-1], pixels[..., -1:] / np.float32(full_scale)
    return Raster(colors, full_scale, is_color=True, shown=colors * alpha)


def _ends_in_channels(shape: tuple[int, ...]) -> bool:
    height, width, channels = shape[-3:]
    return channels <= 4 or (channels <= 16 and 2 * channels < min(height, width))


def _as_frames(array: np.ndarray, axes: str) -> np.ndarray:
    """Gives (T, H, W, C). `axes` has tifffile's letters, in which S and C are channels."""
    if array.dtype.kind not in "buif" or array.size == 0:
        raise ValueError(f"expected real numbers, got {array.dtype} of the shape {array.shape}")
    groups = [
        [axis for axis, letter in enumerate(axes) if letter in letters]
        for letters in (set(axes) - set("YXCS"), "Y", "X", "CS")
    ]
    if sum(array.shape[axis] > 1 for axis in groups[0]) > 1:
        raise ValueError(f"expected one axis of time, got {axes} of the shape {array.shape}")
    shape = [math.prod(array.shape[axis] for axis in group) for group in groups]
    check_size(shape[2], shape[1])
    return array.transpose([axis for group in groups for axis in group]).reshape(shape)


def _full_scale(array: np.ndarray, bits: int) -> int:
    return 2**bits - 1 if array.dtype.kind in "ui" and bits <= 16 else 1


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Applies the orientation tag that TIFF and Exif share."""
    mirror, flip = orientation in (2, 3, 6, 7), orientation in (3, 4, 7, 8)
    return reorient(pixels, orientation in (5, 6, 7, 8), mirror, flip)
