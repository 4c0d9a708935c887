"""Decoded frames and frozen features on disk, so that training waits for neither."""

import contextlib
import hashlib
import os
import shutil
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import Tensor
from tqdm import tqdm

from fastconvlstm.data.clip_format import ClipFormat
from fastconvlstm.data.clips import Clip
from fastconvlstm.data.files import DataError, DataWarning, check_sums, visible_entries
from fastconvlstm.data.video import read_clip
from fastconvlstm.models import InteractionModel
from training.saving import write_tensors

# Part of each entry's name. It goes up when the readers give other frames for the same file.
_READER_VERSION = 2


@contextlib.contextmanager
def cache_folder(accelerator: Accelerator, chosen: Path | None, out: Path) -> Iterator[Path]:
    """The user's folder, which stays, or one in the run's folder, which goes at the end."""
    folder = chosen or out / ".fastconvlstm-clips"  # A name that no folder of the user's has.
    folder.mkdir(parents=True, exist_ok=True)
    yield folder
    accelerator.wait_for_everyone()
    if chosen is None and accelerator.is_main_process:
        shutil.rmtree(folder)


def files_of(clip: Clip) -> list[os.stat_result]:
    paths = visible_entries(clip.path) if clip.path.is_dir() else [clip.path]
    return [path.stat() for path in paths if path.exists()]


class FrameCache:
    """Decodes all clips, and names every unreadable one before any training."""

    def __init__(
        self, accelerator: Accelerator, folder: Path, clips: Sequence[Clip], clip_format: ClipFormat
    ) -> None:
        self.paths = {}
        for clip in clips:
            versions = [(file.st_size, file.st_mtime_ns) for file in files_of(clip)]
            source = (
                clip.path.resolve(),
                clip.seconds,
                clip.frame_range,
                versions,
                _READER_VERSION,
            )
            self.paths[clip] = _entry(folder, source, clip_format.frames, clip_format.frame_size)

        def decode(clip: Clip) -> str | None:
            try:
                frames, seconds = read_clip(clip, clip_format.frames, clip_format.frame_size)
            except DataError as error:
                return str(error)
            write_tensors(self.paths[clip], {"frames": frames, "seconds": seconds})
            return None

        missing = _my_missing(accelerator, self.paths)
        pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 16))
        try:
            outcomes = _progress(accelerator, pool.map(decode, missing), len(missing), "decoding")
            failures = gather_object([failure for failure in outcomes if failure])
        finally:
            pool.shutdown(cancel_futures=True)
        if failures:
            lines = [f"{len(failures)} of {len(clips)} clips cannot be read:", *failures]
            raise DataError("\n  ".join(lines))

    def frames(self, clip: Clip) -> Tensor:
        return _load(self.paths[clip])["frames"]

    def seconds(self, clip: Clip) -> float | None:
        return _load(self.paths[clip])["seconds"]


class FeatureCache:
    """A frozen backbone's features for each view of each clip."""

    def __init__(
        self, accelerator: Accelerator, frames: FrameCache, model: InteractionModel
    ) -> None:
        weights = hashlib.sha256()
        for tensor in (*model.backbone.state_dict().values(), model.input_mean, model.input_std):
            weights.update(tensor.cpu().numpy().tobytes())
        settings = [model.config[name] for name in ("backbone", "head", "differences")]
        settings += [model.clip_format.crop_size, model.clip_format.mirror, weights.hexdigest()]
        self.paths = {
            clip: _entry(path.parent, path.name, settings) for clip, path in frames.paths.items()
        }
        model.eval()
        missing = _my_missing(accelerator, self.paths)
        for clip in _progress(accelerator, missing, len(missing), "features"):
            views = model.clip_format.views(frames.frames(clip).to(accelerator.device))
            with torch.no_grad():
                features = torch.cat([model.features(view[None]) for view in views])
            write_tensors(self.paths[clip], features.cpu())
        accelerator.wait_for_everyone()

    def views(self, clip: Clip) -> Tensor:
        """(views, T, C, ...)."""
        return _load(self.paths[clip])


def _entry(folder: Path, *key: object) -> Path:
    return folder / f"{hashlib.sha256(ascii(key).encode()).hexdigest()[:32]}.pt"


def _my_missing(accelerator: Accelerator, paths: dict[Clip, Path]) -> list[Clip]:
    mine = list(paths)[accelerator.process_index :: accelerator.num_processes]
    return [clip for clip in mine if not _is_whole(paths[clip])]


def _is_whole(path: Path) -> bool:
    if not path.exists():
        return False
    try:
        check_sums(path)
    except DataError as error:
        warnings.warn(f"{error}; this cache entry is made again", DataWarning, 1)
        return False
    return True


def _progress(accelerator: Accelerator, items: Any, total: int, title: str) -> Any:
    return tqdm(
        items, title, total, unit="clip", disable=not (total and accelerator.is_main_process)
    )


def _load(path: Path) -> Any:
    return torch.load(path, weights_only=True, mmap=True)
