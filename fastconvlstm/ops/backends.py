"""Which back end serves a call, and why when it is not the fastest."""

import contextlib
import functools
import importlib
import importlib.util
import os
import threading
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch

from fastconvlstm.ops import extension
from fastconvlstm.ops.routes import SlowPathWarning
from fastconvlstm.ops.torch_internals import active_transform, constant_under_compile

BACKENDS = ("reference", "cpu", "triton")
OLDEST_CAPABILITY = (7, 5)  # The oldest that the tests compile for.

_NO_EXTENSION = (
    "the C++ kernels were not built; to get them, install a C++ compiler and reinstall "
    "fastconvlstm with `pip install --force-reinstall --no-deps --no-cache-dir`"
)


class Choice(NamedTuple):
    name: str
    fallback: str | None = None  # Why the reference runs in place of the kernels.


def _checked_name(argument: str, name: str) -> str:
    if name not in BACKENDS:
        raise ValueError(f"{argument}: expected one of {BACKENDS}, got {name!r}")
    return name


_VARIABLE = "FASTCONVLSTM_BACKEND"
_FROM_ENVIRONMENT = os.environ.get(_VARIABLE) and _checked_name(_VARIABLE, os.environ[_VARIABLE])


class _Forced(threading.local):
    # A thread-local, because torch.compile can guard on one but not on a context variable.
    def __init__(self) -> None:
        self.name = _FROM_ENVIRONMENT or None


_forced = _Forced()


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """Forces a back end on this thread: ``"reference"``, ``"cpu"`` or ``"triton"``.

    A backward pass uses the back end of its forward pass. The environment variable
    ``FASTCONVLSTM_BACKEND``, read on import, does the same for the whole process.

    Example:
        >>> layer = fastconvlstm.ConvLSTM(3, 8)
        >>> with fastconvlstm.backend("reference"):
        ...     output, state = layer(torch.randn(4, 1, 3, 16, 16))
    """
    previous, _forced.name = _forced.name, _checked_name("name", name)
    try:
        yield
    finally:
        _forced.name = previous


def forced_backend() -> str | None:
    """The one that `backend` or the environment asks for."""
    return _forced.name


def choose_backend(device: torch.device) -> str:
    """Names the back end for a call whose tensors are on `device`."""
    if active_transform():
        return "reference"
    if _forced.name is None:
        return _default_name(device)
    check_backend_device(_forced.name, device)
    return _forced.name


def select_backend(device: torch.device) -> Choice:
    """`choose_backend`, with the reason for any fallback."""
    name = choose_backend(device)
    if name != "reference" or _forced.name == name:
        return Choice(name)
    if transform := active_transform():
        return Choice(name, f"the kernels cannot serve {transform}")
    return Choice(name, _find_obstacle(device))


def check_backend_device(name: str, device: torch.device) -> None:
    """Raises unless a back end that was asked for by name can run on `device`."""
    if name == "reference":
        return
    if name == "cpu" and device.type != "cpu":
        raise ValueError(f"backend 'cpu': expected tensors on the CPU, got {device}")
    if name == "triton" and device.type != "cuda":
        if os.environ.get("TRITON_INTERPRET") != "1":
            raise ValueError(
                f"backend 'triton': expected CUDA tensors (or TRITON_INTERPRET=1), got {device}"
            )
    elif obstacle := _find_obstacle(device):
        raise RuntimeError(f"backend {name!r} cannot run on {device}: {obstacle}")


# torch.compile calls these two as they are, but only if they are plain functions.
@constant_under_compile
def _default_name(device: torch.device) -> str:
    return _choose_default(device)


@constant_under_compile
def _find_obstacle(device: torch.device) -> str | None:
    return _probe(device)


@functools.cache
def _choose_default(device: torch.device) -> str:
    if device.type == "meta":
        return "reference"
    if obstacle := _probe(device):
        message = f"fastconvlstm is using plain PyTorch on {device}, which is slower: {obstacle}."
        warnings.warn(message, SlowPathWarning, stacklevel=1)
        return "reference"
    return "cpu" if device.type == "cpu" else "triton"


@functools.cache
def _probe(device: torch.device) -> str | None:
    """What keeps the kernels from running on `device`, if anything does."""
    if device.type == "cpu":
        return _NO_EXTENSION if extension.native is None else None
    if device.type != "cuda":
        return f"there are no kernels for {device.type} devices"
    if torch.version.hip is not None:  # ROCm also calls its devices "cuda".
        return "the GPU kernels are for NVIDIA cards only"
    if importlib.util.find_spec("triton") is None:
        return "the triton package is not installed"
    if not torch.cuda.is_available():  # Fake tensors, traced here to be run elsewhere.
        return None
    card, capability = torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)
    if capability < OLDEST_CAPABILITY:
        found, oldest = (".".join(map(str, each)) for each in (capability, OLDEST_CAPABILITY))
        return f"{card} has compute capability {found}, and the kernels need {oldest}"
    try:
        with torch.cuda.device(device):
            importlib.import_module("fastconvlstm.ops.gpu.probe").compile_and_load()
    except Exception as error:  # Triton has no one type for a missing compiler, header or driver.
        summary = str(error).strip().partition("\n")[0][:300]
        return (
            f"Triton cannot build a kernel for {card}, for which it needs a C compiler, Python's "
            f"headers and a recent driver ({type(error).__name__}: {summary})"
        )
    return None
