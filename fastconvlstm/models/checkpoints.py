"""One file that holds a model's architecture and weights."""

import json
import os
import zipfile
from pathlib import Path
from typing import Any, TypeVar

import torch

from fastconvlstm.data.files import DataError, check_file, check_sums
from fastconvlstm.models.events import EventModel
from fastconvlstm.models.interactions import InteractionModel

FORMAT_VERSION = 1
CHECKPOINT = "checkpoint.pt"

Model = EventModel | InteractionModel
_Kind = TypeVar("_Kind", EventModel, InteractionModel)
# Checkpoints store these names, so they never change.
_ARCHITECTURES: dict[str, type[Model]] = {"events": EventModel, "interactions": InteractionModel}


def checkpoint_of(model: Model) -> dict[str, Any]:
    """What to give `torch.save` so that `load_model` can rebuild `model`. It may hold more."""
    names = [name for name, kind in _ARCHITECTURES.items() if isinstance(model, kind)]
    if not names:
        raise TypeError(
            "model: expected an EventModel or an InteractionModel, not wrapped by torch.compile or "
            f"DDP, got {type(model).__name__}"
        )
    return {
        "format_version": FORMAT_VERSION,
        "architecture": names[0],
        # A NumPy number would be saved without complaint, and refused by `weights_only`.
        "config": json.loads(json.dumps(model.config, default=lambda number: number.item())),
        "weights": model.state_dict(),
    }


def read_checkpoint(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Reads a checkpoint onto the CPU with ``weights_only=True``, and checks its format."""
    path = Path(path)
    check_file(path)
    if zipfile.is_zipfile(path):  # torch's older format has no checksums
        check_sums(path)
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # torch raises a dozen kinds, depending on where a file is broken
        raise DataError(f"{path}: expected a whole checkpoint, but it cannot be read") from error
    if not isinstance(checkpoint, dict) or "format_version" not in checkpoint:
        raise DataError(f"{path}: expected a fastconvlstm checkpoint, got another kind of file")
    if checkpoint["format_version"] != FORMAT_VERSION:
        raise DataError(
            f"{path}: expected format version {FORMAT_VERSION}, got "
            f"{checkpoint['format_version']!r}; a newer fastconvlstm may read it"
        )
    if missing := {"architecture", "config", "weights"} - checkpoint.keys():
        raise DataError(f"{path}: expected a whole checkpoint, but it lacks {sorted(missing)}")
    return checkpoint


def load_model(path: str | os.PathLike[str], kind: type[_Kind]) -> _Kind:
    """Rebuilds a model of the class `kind` from its checkpoint alone, on the CPU, for evaluation.

    `path` may also be a folder that holds ``checkpoint.pt``.

    Example:
        >>> torch.save(checkpoint_of(EventModel()), "checkpoint.pt")
        >>> model = load_model("checkpoint.pt", EventModel)
    """
    path = _checkpoint_in(Path(path)) if Path(path).is_dir() else path
    checkpoint = read_checkpoint(path)
    if _ARCHITECTURES.get(checkpoint["architecture"]) is not kind:
        raise DataError(
            f"{path}: expected a checkpoint of {kind.__name__}, got one of a model of "
            f"{checkpoint['architecture']}"
        )
    model = kind(**checkpoint["config"])
    try:
        model.load_state_dict(checkpoint["weights"])
    except RuntimeError as error:
        reason = " ".join(str(error).split())
        raise DataError(f"{path}: expected weights that fit its model: {reason:.300}") from None
    return model.eval()


def _checkpoint_in(folder: Path) -> Path:
    path = folder / CHECKPOINT
    if not path.exists() and (inner := min(folder.rglob(CHECKPOINT), default=None)):
        raise DataError(f"{folder}: expected one run, got a folder of runs such as {inner.parent}")
    return path
