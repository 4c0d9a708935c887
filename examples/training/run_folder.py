"""The folder of a run, which belongs to one command."""

import argparse
import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.utils import broadcast_object_list
from filelock import FileLock, Timeout

from fastconvlstm.models.checkpoints import CHECKPOINT
from training.command_line import UsageError
from training.saving import write_json

SETTINGS = "settings.json"
METRICS = "metrics.json"
_LOCK = ".lock"
# A run may go on from another place or on another device. Its data is known by a digest.
_FREE_OPTIONS = ("data", "test_data", "root", "out", "cpu", "cache")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UsageError(f"{path}: expected the JSON that a run wrote: {error}") from None


@contextlib.contextmanager
def claim_folder(
    accelerator: Accelerator, options: argparse.Namespace, data_digest: str
) -> Iterator[None]:
    """Holds `options.out` for this run. It must be empty, or hold a run of the same command."""
    settings = {name: value for name, value in vars(options).items() if name not in _FREE_OPTIONS}
    settings = json.loads(json.dumps(settings | {"data_digest": data_digest}, default=str))
    with contextlib.ExitStack() as stack:
        refusal = None
        if accelerator.is_main_process:
            try:
                _claim(options.out, settings, stack)
            except (UsageError, OSError) as error:
                refusal = f"--out {options.out}: {error}"
        if refusal := broadcast_object_list([refusal])[0]:
            raise UsageError(refusal)
        yield


def _holds_a_run(folder: Path) -> bool:
    """Many programs keep a settings.json, and another's must not be replaced."""
    path = folder / SETTINGS
    return path.exists() and b'"data_digest"' in path.read_bytes()


def _claim(folder: Path, settings: dict[str, Any], stack: contextlib.ExitStack) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    is_foreign = not _holds_a_run(folder) and any(
        not entry.name.startswith(".") and entry.suffix not in (".log", ".out")
        for entry in folder.iterdir()
    )
    if is_foreign:
        raise UsageError("expected a new or empty folder, or a run's, but it holds other files")
    try:
        stack.enter_context(FileLock(folder / _LOCK, timeout=0))
    except Timeout:
        raise UsageError("another process is training in this folder") from None
    if not (folder / SETTINGS).exists():
        write_json(folder / SETTINGS, settings)
    for leftover in folder.rglob(f".{CHECKPOINT}.*.partial"):  # from a kill in mid-write
        leftover.unlink()
    earlier = read_json(folder / SETTINGS)
    changes = [
        f"{name} was {earlier.get(name)!r} and is now {settings.get(name)!r}"
        for name in sorted(settings.keys() | earlier.keys())
        if earlier.get(name) != settings.get(name)
    ]
    if changes and any(any(folder.rglob(name)) for name in (CHECKPOINT, METRICS)):
        raise UsageError(f"it holds another run ({'; '.join(changes)}); choose a new folder")
    if changes:  # the earlier command stopped before it had anything to lose
        write_json(folder / SETTINGS, settings)
