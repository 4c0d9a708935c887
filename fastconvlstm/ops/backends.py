"""Which back end serves a call."""

import contextlib
import importlib.util
import os
import threading
from collections.abc import Iterable, Iterator

import torch
from torch.autograd import forward_ad

BACKENDS = ("reference", "cpu", "triton")
_PLAIN_TYPES = frozenset((torch.Tensor, torch.nn.Parameter, type(None)))

# ROCm also calls its devices "cuda", but the kernels are built for NVIDIA's.
_HAS_TRITON = importlib.util.find_spec("triton") is not None and torch.version.hip is None


class _Forced(threading.local):
    # A thread-local, because torch.compile can guard on one but not on a context variable.
    def __init__(self) -> None:
        self.name: str | None = None


_forced = _Forced()


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """Forces a back end on this thread: ``"reference"``, ``"cpu"`` or ``"triton"``.

    A backward pass uses the back end of its forward pass.

    Example:
        >>> with fastconvlstm.backend("reference"):
        ...     output, state = layer(frames)
    """
    if name not in BACKENDS:
        raise ValueError(f"name: expected one of {BACKENDS}, got {name!r}")
    previous, _forced.name = _forced.name, name
    try:
        yield
    finally:
        _forced.name = previous


def choose_backend(device: torch.device) -> str:
    """Names the back end for a call whose tensors are on `device`."""
    if needs_plain_torch():
        return "reference"
    name = _forced.name
    if name is None:
        if device.type == "cpu":
            return "cpu"
        return "triton" if device.type == "cuda" and _HAS_TRITON else "reference"
    check_backend_device(name, device)
    return name


def check_backend_device(name: str, device: torch.device) -> None:
    if name == "cpu" and device.type != "cpu":
        raise ValueError(f"backend 'cpu': expected tensors on the CPU, got {device}")
    if name == "triton":
        if not _HAS_TRITON:
            raise ImportError("backend 'triton' needs the triton package, and does not run on ROCm")
        if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
            raise ValueError(
                f"backend 'triton': expected CUDA tensors (or TRITON_INTERPRET=1), got {device}"
            )


def may_skip_dispatcher(tensors: Iterable[object]) -> bool:
    """True if nothing would notice a kernel called directly, which saves tiny calls much time."""
    return (
        not torch.compiler.is_compiling()
        and torch._C._len_torch_dispatch_stack() == 0
        and _PLAIN_TYPES.issuperset(map(type, tensors))
    )


def needs_plain_torch() -> bool:
    """ONNX export, tracing, torch.func and forward-mode AD cannot see into a custom op."""
    return (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch.jit.is_tracing()  # Which the older ONNX exporter also does.
        or (torch.compiler.is_compiling() and torch.onnx.is_in_onnx_export())
    )
