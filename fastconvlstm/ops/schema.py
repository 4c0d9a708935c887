"""Turns named tuples into the flat arguments of a torch op, and back."""

import functools
import hashlib
import typing
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    str: "str",
    bool: "bool",
    int: "SymInt",
    float: "float",
    torch.dtype: "ScalarType",
}
_SCHEMA_TYPES |= {kind | None: f"{name}?" for kind, name in _SCHEMA_TYPES.items()}
_SCHEMA_TYPES[tuple[int, ...]] = "SymInt[]"

# An op cannot return None, so an empty vector of this dtype stands for it.
_ABSENT = torch.int8


def _fingerprint() -> str:
    ops = Path(__file__).parent
    digest = hashlib.sha256()
    for path in sorted([*ops.rglob("*.py"), *ops.parent.glob("_native*")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


# An argument that every op takes and ignores. It puts the ops' code into the key of
# torch.compile's caches, so that a graph compiled for other code is not used again.
FINGERPRINT = _fingerprint()


def declare(fields: Any) -> list[str]:
    """The schema's entry for each field of a named tuple."""
    return [f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in typing.get_type_hints(fields).items()]


def declare_results(*groups: Any) -> str:
    return f"({', '.join(f'Tensor {name}' for fields in groups for name in fields._fields)})"


def split(arguments: Sequence[Any], *groups: Any) -> list[Any]:
    """One named tuple for each of `groups`, and then the arguments that remain."""
    parts, start = [], 0
    for fields in groups:
        values = list(arguments[start : start + len(fields._fields)])
        for index in _find_tuples(fields):
            values[index] = tuple(values[index] or ())  # AOTInductor gives None for an empty list.
        parts.append(fields(*values))
        start += len(values)
    return [*parts, *arguments[start:]]


@functools.cache
def _find_tuples(fields: Any) -> list[int]:
    kinds = typing.get_type_hints(fields).values()
    return [index for index, kind in enumerate(kinds) if kind == tuple[int, ...]]


def to_returned(tensors: Iterable[Tensor | None], like: Tensor) -> Any:
    filled = [like.new_empty(0, dtype=_ABSENT) if each is None else each for each in tensors]
    return filled[0] if len(filled) == 1 else tuple(filled)


def from_returned(returned: Any) -> list[Tensor | None]:
    tensors = [returned] if isinstance(returned, Tensor) else returned
    return [None if each.dtype == _ABSENT and each.shape == (0,) else each for each in tensors]
