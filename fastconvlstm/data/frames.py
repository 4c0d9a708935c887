"""Reads clips that are stored as folders of images, one image a frame. Needs Pillow."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor

from fastconvlstm.data.files import DataError, check_file, files_with_suffix, visible_entries

IMAGE_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
MAX_PIXELS = 8192 * 8192
# Left to itself, Pillow would hand a misnamed file to any of its plugins.
_FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")


def frame_paths(folder: Path) -> list[Path]:
    """Lists a folder's images in natural order (2 before 10). Other files are passed over."""
    if not folder.is_dir():
        found = "a file" if folder.exists() else "nothing"
        raise DataError(f"{folder}: expected a folder of frames, found {found}")
    return files_with_suffix(folder, IMAGE_SUFFIXES)


def frame_folders(root: Path) -> list[Path]:
    """Lists `root` and the folders at any depth below it, if they hold images, each once."""
    seen: set[Path] = set()

    def search(folder: Path) -> Iterator[Path]:
        if folder.resolve() in seen:  # Links can repeat a clip, or form a loop.
            return
        seen.add(folder.resolve())
        if frame_paths(folder):
            yield folder
        for entry in visible_entries(folder):
            if entry.is_dir():
                yield from search(entry)

    return list(search(root))


def read_frame(
    path: str | os.PathLike[str], *, no_data: float | None = None, indices: bool = False
) -> Tensor:
    """Reads one image, upright, as float32 (C, H, W). C is 1 if it is grey, and else 3.

    8-bit and 16-bit values are scaled to 0..1, and floats are kept. Transparency reads as black.

    Args:
        no_data: A value as the file stores it, such as 255, to read as NaN. In a palette image it
            is an index, and in a colour image every channel must have it.
        indices: Reads a palette image's indices in place of its colours.

    Example:
        >>> rain = read_frame("radar/1545.gif", no_data=255, indices=True)
    """
    with _opened(Path(path)) as image:
        # A camera's JPEG may carry a preview as a second image.
        if getattr(image, "is_animated", False) and image.format != "MPO":
            raise ValueError("it holds several frames; save each as a file of its own")
        upright = ImageOps.exif_transpose(image)
        if upright.mode == "F" or upright.mode.startswith("I"):
            stored = values = np.atleast_3d(np.asarray(upright)).astype(np.float32)
            full_scale = 1 if upright.mode == "F" else 65535
        else:
            is_palette = upright.mode == "P"
            values = (
                np.atleast_3d(np.asarray(upright)) if is_palette and indices else _colors(upright)
            )
            stored = np.atleast_3d(np.asarray(upright)) if is_palette else values
            full_scale = 255
            if no_data is not None and no_data not in range(256):
                raise ValueError(f"its values run from 0 to 255, so no_data cannot be {no_data:g}")
    frame = values.astype(np.float32) / full_scale
    if no_data is not None:
        frame[(stored == np.float32(no_data)).all(2)] = np.nan
    frame[np.isinf(frame)] = np.nan
    return torch.from_numpy(frame).permute(2, 0, 1)


def read_frames(
    folder: str | os.PathLike[str],
    *,
    size: tuple[int, int] | None = None,
    max_side: int | None = None,
    no_data: float | None = None,
    indices: bool = False,
) -> Tensor:
    """Reads a folder's images as (T, C, H, W), each as :func:`read_frame` does.

    Args:
        size: (H, W), to resize every frame to. Without it, all must have one size.
        max_side: Without `size`, shrinks frames by the least whole factor that fits them in this.

    Example:
        >>> clip = read_frames("clips/walk", max_side=128)
    """
    paths = frame_paths(Path(folder))
    if not paths:
        raise DataError(f"{folder}: expected images ({', '.join(IMAGE_SUFFIXES)}), found none")
    frames, first_size = [], None
    for path in paths:
        frame = read_frame(path, no_data=no_data, indices=indices)
        _, height, width = frame.shape
        first_size = first_size or (width, height)
        if size is None and (width, height) != first_size:
            raise DataError(
                f"{path}: expected {first_size[0]}x{first_size[1]} pixels, as in {paths[0].name}, "
                f"got {width}x{height}; remove the odd file, or give a size to resize all frames to"
            )
        factor = -(-max(height, width) // max_side) if max_side else 1
        frames.append(_resize(frame, size or (-(-height // factor), -(-width // factor))))
    return torch.stack(torch.broadcast_tensors(*frames))


def share_color_scale(paths: Iterable[Path]) -> bool:
    """Whether all the images have one palette, whose colours change little from index to index.

    The indices are then measurements, as in a radar image. In any other palette they are arbitrary.
    """
    palettes = set()
    for path in paths:
        with _opened(path) as image:
            if image.mode != "P":
                return False
            palettes.add(tuple(image.getpalette() or ()))
        if len(palettes) > 1:
            return False
    colors = np.array(list(palettes)).reshape(-1, 3)
    changes = np.abs(np.diff(colors, axis=0)).max(1, initial=0)
    changes = changes[changes > 0]  # A short palette is padded with one colour.
    return len(changes) >= 32 and bool(np.quantile(changes, 0.9) <= 8)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    """Opens an image, and gives whatever goes wrong while it is read the file's name."""
    check_file(path)
    try:
        with Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"{image.width}x{image.height} is over {MAX_PIXELS:,} pixels")
            yield image
    except Exception as error:  # Damaged files raise many kinds of error in Pillow's decoders.
        raise DataError(f"{path}: cannot be read as a frame: {error}") from error


def _colors(image: Image.Image) -> np.ndarray:
    """Gives (H, W, 3) bytes, or (H, W, 1) if they are all grey."""
    if image.has_transparency_data:
        black = Image.new("RGBA", image.size, "black")
        image = Image.alpha_composite(black, image.convert("RGBA"))
    colors = np.asarray(image.convert("RGB"))
    return colors[..., :1] if (colors == colors[..., :1]).all() else colors


def _resize(frame: Tensor, size: tuple[int, int]) -> Tensor:
    """Averages what is known in each new pixel, which is NaN if less than half of it is."""
    if frame.shape[1:] == size:
        return frame
    known = F.adaptive_avg_pool2d(frame.isfinite().float(), size)
    mean = F.adaptive_avg_pool2d(frame.nan_to_num(), size) / known
    return mean.masked_fill(known < 0.5, torch.nan)
