"""Keeps packed weights between calls, inside a scope that the user opens."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim.optimizer import register_optimizer_step_post_hook

from fastconvlstm.ops.routes import warn_slow
from fastconvlstm.ops.torch_internals import base_of, version_of

# Where a back end keeps what it made from one state of some weights, under keys of its own.
Slot = dict[Any, Any]


class _Entry:
    __slots__ = ("slot", "versions", "watchers")

    def __init__(self, versions: list[int], watchers: list[Any]) -> None:
        self.slot: Slot = {}
        self.versions = versions
        self.watchers = watchers  # Weak references that drop the entry when a weight is freed.


class _Thread(threading.local):
    def __init__(self) -> None:
        self.depth = 0
        self.entries: dict[object, _Entry] | None = None


_thread = _Thread()
_open_scopes: dict[int, dict[object, _Entry]] = {}  # Of all threads.


def cached_weights() -> Any:
    """A scope, or a decorator, inside which each set of weights is packed only once.

    The kernels rearrange weights before they use them. A layer does so once for a sequence, but a
    cell or a convolution in a loop does so at every step, unless the loop runs in this scope.

    An optimiser's step, ``load_state_dict``, and any in-place change that autograd can see are
    noticed. A write through ``weight.data`` or a NumPy view is not: make those outside the scope.

    The scope belongs to its thread and may be nested. Nothing is kept after it, except by the
    autograd graph, so the backward pass gains too. It has no effect on compiled code.

    Example:
        >>> cell, state = fastconvlstm.ConvLSTMCell(3, 8), None
        >>> with fastconvlstm.cached_weights():
        ...     for frame in torch.randn(5, 1, 3, 16, 16):
        ...         state = cell(frame, state)
    """
    return contextlib.nullcontext() if torch.compiler.is_compiling() else _scope()


@contextlib.contextmanager
def _scope() -> Iterator[None]:
    if torch.compiler.is_compiling():  # A decorated function is being compiled.
        yield
        return
    if _thread.depth == 0:
        _watch_optimizers()
        _thread.entries = _open_scopes[threading.get_ident()] = {}
    _thread.depth += 1
    try:
        yield
    finally:
        _thread.depth -= 1
        if _thread.depth == 0:
            _open_scopes.pop(threading.get_ident()).clear()
            _thread.entries = None


@functools.cache
def _watch_optimizers() -> None:
    """Fused optimisers change weights without counting it.

    The hook is never removed, since another thread may be iterating over the hooks.
    """

    def drop_all(*_: object) -> None:
        for entries in list(_open_scopes.values()):
            entries.clear()

    register_optimizer_step_post_hook(drop_all)


def weight_slot(*weights: Tensor | None, expects_reuse: bool = True) -> Slot | None:
    """The slot for the present values of `weights`, or None if nothing should be kept.

    A slot is never emptied: changed weights get a new one. What it holds must not refer to the
    weights themselves, or temporary ones would never be freed.

    Weights that are not parameters (parametrised, cast) may be made anew for each call, so they
    get a slot only when they come a second time. Without `expects_reuse`, so do parameters.
    """
    entries = _thread.entries
    if entries is None:
        return None
    present = [weight for weight in weights if weight is not None]
    if present[0].is_cuda and torch.cuda.is_current_stream_capturing():
        return None  # A replay has to pack the weights of its own time.
    bases, places, versions = [], [], []
    for weight in present:
        base, version = base_of(weight), version_of(weight)
        if version is None:
            if isinstance(base, Parameter):
                cause = "weights that were created in inference mode do not count their changes"
                warn_slow("cached_weights", cause)
            return None
        bases.append(base)
        versions.append(version)
        places.append((id(base), weight.data_ptr(), weight.shape, weight.stride(), weight.dtype))

    key = tuple(places)
    entry = entries.get(key)
    if entry is not None and entry.versions == versions:
        return entry.slot

    # Storage is watched because a new weight may get a freed one's address. Parameters themselves
    # are not, because torch cannot swap a tensor that has a weak reference.
    temporaries = [base for base in bases if not isinstance(base, Parameter)]
    owners = [*temporaries, *(weight.untyped_storage() for weight in present)]
    watchers = [weakref.ref(owner, lambda _: entries.pop(key, None)) for owner in owners]
    entry = entries[key] = _Entry(versions, watchers)
    return entry.slot if expects_reuse and not temporaries else None
