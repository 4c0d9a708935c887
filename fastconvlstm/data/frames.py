"""Reads clips that are stored as frames: a folder of images, or one array file.

Needs ``fastconvlstm[frames]``.
"""

import functools
import os
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastconvlstm.data.files import DataError
from fastconvlstm.data.frame_files import frame_paths
from fastconvlstm.data.rasters import Raster, decode


def read_frame(
    path: str | os.PathLike[str], *, no_data: float | None = None, indices: bool = False
) -> Tensor:
    """Reads one image or ``.npy`` file, which may be gzipped, upright, as float32 (C, H, W).

    C is 1 for grey, 3 for colour, and else the number of bands. Integers of up to 16 bits are
    divided by the largest that the file can hold, and other values are kept. Transparency reads
    as black. Infinity and a GeoTIFF's declared no-data value read as NaN.

    Args:
        path: The file.
        no_data: A value as the file stores it, such as 255, to read as NaN. In a palette image it
            is an index, and in a colour image every channel must have it.
        indices: Reads a palette image's indices in place of its colours.

    Example:
        >>> np.save("rain.npy", [[2.5, -999.0]])
        >>> read_frame("rain.npy", no_data=-999)
        tensor([[[2.5000,    nan]]])
    """
    first, *others = decode(Path(path))
    if others:
        raise DataError(
            f"{path}: expected one frame, got several frames ({1 + len(others)}); save each as a "
            "file of its own, or give this file as the clip"
        )
    return _values(first, path, no_data, indices)


def read_frames(
    folder: str | os.PathLike[str],
    *,
    size: tuple[int, int] | None = None,
    max_side: int | None = None,
    no_data: float | None = None,
    indices: bool = False,
) -> Tensor:
    """Reads a clip as (T, C, H, W), each frame as `read_frame` does.

    Args:
        folder: A folder of frames, or one ``.npy`` or TIFF file that holds them all.
        size: (H, W), to resize every frame to. Without it, all must have one size.
        max_side: Without `size`, shrinks frames by the least whole factor that fits them in this.
        no_data: See `read_frame`.
        indices: See `read_frame`.

    Example:
        >>> np.save("walk.npy", np.zeros((10, 48, 64, 2)))
        >>> read_frames("walk.npy", max_side=32).shape
        torch.Size([10, 2, 24, 32])
    """
    frames: list[Tensor] = []
    for name, read in frame_readers(Path(folder), no_data, indices).items():
        frame = read()
        channels, height, width = frame.shape
        if not frames:
            first_name, first_channels, first_size = Path(name).name, channels, (width, height)
        if size is None and (width, height) != first_size:
            raise DataError(
                f"{name}: expected {first_size[0]}x{first_size[1]} pixels, as in {first_name}, "
                f"got {width}x{height}; remove the odd file, or give a size to resize all frames to"
            )
        if channels != first_channels and {channels, first_channels} != {1, 3}:
            raise DataError(
                f"{name}: expected {first_channels} channels, as in {first_name}, got {channels}"
            )
        factor = -(-max(height, width) // max_side) if max_side else 1
        frames.append(_resize(frame, size or (-(-height // factor), -(-width // factor))))
    return torch.stack(torch.broadcast_tensors(*frames))


def frame_readers(
    clip: Path, no_data: float | None = None, indices: bool = False
) -> dict[str, Callable[[], Tensor]]:
    """For each frame of a folder or array file, in order, its name and a function that reads it."""
    if clip.is_file():
        return {
            f"{clip}, frame {number}": functools.partial(_values, raster, clip, no_data, indices)
            for number, raster in enumerate(decode(clip, as_sequence=True))
        }
    if not (paths := frame_paths(clip)):
        raise DataError(f"{clip}: expected images or .npy files, found none")
    read = functools.partial(read_frame, no_data=no_data, indices=indices)
    return {str(path): functools.partial(read, path) for path in paths}


def share_color_scale(paths: Iterable[Path]) -> bool:
    """Whether all the images have one palette, whose colours change little from index to index.

    The indices are then measurements, as in a radar image. In any other palette they are arbitrary.
    """
    palettes = set()
    for path in paths:
        palettes.add(decode(path)[0].palette)
        if None in palettes or len(palettes) > 1:
            return False
    colors = np.array(list(palettes)).reshape(-1, 3)
    changes = np.abs(np.diff(colors, axis=0)).max(1, initial=0)
    changes = changes[changes > 0]  # A short palette is padded with one colour.
    return len(changes) >= 32 and bool(np.quantile(changes, 0.9) <= 8)


@np.errstate(over="ignore")  # What float32 cannot hold becomes infinite, and so no data.
def _values(raster: Raster, path: object, no_data: float | None, indices: bool) -> Tensor:
    stored = raster.stored
    if no_data is not None and stored.dtype.kind in "ui" and not np.isnan(no_data):
        limits = np.iinfo(stored.dtype)
        if not limits.min <= no_data <= limits.max or no_data % 1:
            raise DataError(
                f"{path}: its values are whole numbers from {limits.min} to {limits.max}, so "
                f"no_data cannot be {no_data:g}"
            )
    values = stored if raster.shown is None or (indices and raster.palette) else raster.shown
    frame = values.astype(np.float32) / np.float32(raster.full_scale)
    # A fill is often typed, or printed, with no more digits than float32 has.
    stored = stored.astype(np.float32) if stored.dtype.name == "float64" else stored
    for fill in {no_data, raster.no_data} - {None}:
        is_fill = stored == (stored.dtype.type(fill) if stored.dtype.kind == "f" else fill)
        frame[is_fill.all(2) if raster.is_color else is_fill] = np.nan
    frame[np.isinf(frame)] = np.nan
    is_grey = raster.is_color and frame.shape[2] == 3 and (values == values[..., :1]).all()
    return torch.from_numpy(frame[..., :1] if is_grey else frame).permute(2, 0, 1)


def _resize(frame: Tensor, size: tuple[int, int]) -> Tensor:
    """Averages what is known in each new pixel, which is NaN if less than half of it is."""
    if frame.shape[1:] == size:
        return frame
    known = F.adaptive_avg_pool2d(frame.isfinite().float(), size)
    mean = F.adaptive_avg_pool2d(frame.nan_to_num(), size) / known
    return mean.masked_fill(known < 0.5, torch.nan)
