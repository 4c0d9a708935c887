"""Moves an existing model onto the kernels.

Modules stay the same objects and only change their class, as under torch's parametrisations. So
parameters, hooks, tied weights and references from elsewhere need no care.
"""

import functools
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils.parametrize import is_parametrized, type_before_parametrizations

from fastconvlstm.nn.conv import Conv1d, Conv2d, Conv3d
from fastconvlstm.ops.conv.reference import FEW_CHANNELS
from fastconvlstm.ops.routes import Route, record

_Model = TypeVar("_Model", bound=nn.Module)

_REPLACEMENTS: dict[type, type] = {nn.Conv1d: Conv1d, nn.Conv2d: Conv2d, nn.Conv3d: Conv3d}
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def optimize(model: _Model) -> _Model:
    """Speeds up a model's convolutions in place.

    Each ``nn.Conv1d``, ``nn.Conv2d`` and ``nn.Conv3d`` that can gain becomes ours, which still
    calls torch wherever that is as fast. Parameters, state-dict keys, hooks and parametrisations
    are unchanged. Inside :func:`explain`, it reports what it replaced and what it left.

    Args:
        model: Any module that is not scripted.

    Returns:
        `model` itself.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Conv2d(64, 64, 3), torch.nn.ReLU())
        >>> model = fastconvlstm.optimize(model)
        >>> isinstance(model[0], fastconvlstm.Conv2d)
        True
    """
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise TypeError(f"model: expected an nn.Module that is not scripted, got {type(model)}")
    for module in model.modules():
        if isinstance(module, (*_REPLACEMENTS, *_TRANSPOSED)):
            record(_replace(module))
    return model


def _replace(module: Any) -> Route:
    kind = type_before_parametrizations(module)
    op = f"conv{len(module.kernel_size)}d"
    if (reason := _why_left(module)) is not None:
        return Route(op, "optimize", "torch", f"left {kind.__name__}", None, reason)
    original = next(base for base in _REPLACEMENTS if isinstance(module, base))
    ours = _REPLACEMENTS[original]
    if not isinstance(module, ours):
        _change_class(module, ours if kind is original else _extend(kind, ours))
    caveat = None
    if kind.forward not in (original.forward, ours.forward):  # type: ignore[attr-defined]
        caveat = f"its own forward gains only if it calls {original.__name__}'s"
    return Route(op, "optimize", "cpu", f"replaced {kind.__name__}", None, caveat)


def _why_left(module: Any) -> str | None:
    if isinstance(module, _TRANSPOSED):
        return "it is transposed"
    if isinstance(module, LazyModuleMixin):
        return "it is lazy: run the model once first"
    if module.groups != 1:
        return "it has groups"
    # With a stride, ours steps around a fault of torch's. See `crashes_torch`.
    is_strided_and_narrow = max(module.stride) > 1 and module.in_channels < FEW_CHANNELS
    if max(module.kernel_size) == 1 and not is_strided_and_narrow:
        return "torch is as fast with a kernel of size 1"
    return None


def _change_class(module: nn.Module, kind: type) -> None:
    if is_parametrized(module):
        # Torch keeps the parametrised attributes in a class of the module's own, and expects that
        # class to stand directly on the real one.
        kind = type(type(module).__name__, (kind,), dict(vars(type(module))))
    object.__setattr__(module, "__class__", kind)  # A wrapper may pass its attributes on.


@functools.lru_cache(maxsize=1024)
def _extend(kind: type, addition: type) -> type:
    """A subclass of both, which goes by the name of `kind` and can be pickled.

    `addition` goes behind the user's class, where `super()` in that class finds it.
    """

    def reduce(self: Any, protocol: int) -> Any:
        original: Any = kind.__reduce_ex__
        create, arguments, *state = original(self, max(protocol, 2))
        if arguments and arguments[0] is type(self):
            create, arguments = _new_extended, (kind, addition)
        return (create, arguments, *state)

    names = {name: getattr(kind, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(kind.__name__, (kind, addition), names | {"__reduce_ex__": reduce})


def _new_extended(kind: type, addition: type) -> Any:
    """Pickles refer to this function by name."""
    return object.__new__(_extend(kind, addition))
