"""Turns the arguments of the public calls into a problem, which `checks.py` then checks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastconvlstm.ops.arguments import check_dtype, check_tensor
from fastconvlstm.ops.crf.problem import Problem

Indices = Tensor | Sequence[int] | Sequence[Sequence[int]]
Counts = Tensor | Sequence[int]

_INTEGER_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_LABELS = Problem._fields.index("labels")


def as_tensor(name: str, value: Any) -> Tensor:
    """A tensor as it is, and a (nested) sequence or an array on the CPU."""
    if isinstance(value, Tensor):
        return value
    try:
        return torch.as_tensor(value, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"{name}: expected a tensor or a rectangular sequence, "
            f"got {type(value).__name__} ({error})"
        ) from None


def _move(value: Tensor, device: torch.device | None) -> Tensor:
    """From the CPU to `device`, if one is given, without waiting for a CUDA card."""
    if device is None or not value.is_cpu:
        return value
    # A clone is pageable, so the driver stages it at once. Pinned memory would be read later.
    return value.clone().to(device, non_blocking=device.type == "cuda")


def accelerator_of(emissions: Tensor) -> torch.device | None:
    """Where indices and masks have to be moved. None on the CPU, which is quicker to tell."""
    if not isinstance(emissions, Tensor):
        check_tensor("emissions", emissions)
    return None if emissions.is_cpu else emissions.device


def as_indices(name: str, value: Any, device: torch.device | None = None) -> Tensor:
    """An int64 tensor from a tensor of any integer dtype, or from (nested) sequences of ints."""
    if not isinstance(value, Tensor):
        value = as_tensor(name, value)
    if value.dtype != torch.int64:
        if value.numel() > 0:
            check_dtype(name, value, _INTEGER_DTYPES)
        value = value.long()
    return value if device is None else _move(value, device)


def _as_mask(mask: Tensor, device: torch.device | None) -> Tensor:
    if not isinstance(mask, Tensor):
        check_tensor("mask", mask)
    if mask.dtype != torch.bool:
        check_dtype("mask", mask, (torch.bool, *_INTEGER_DTYPES))
        mask = mask.bool()
    return _move(mask, device)


def make_problem(
    emissions: Tensor,
    transitions: Tensor,
    parents: Indices | None,
    *,
    mask: Tensor | None = None,
    num_labels: Counts | None = None,
    edge_types: Indices | None = None,
    start: Tensor | None = None,
    end: Tensor | None = None,
    allowed: Tensor | None = None,
    allowed_start: Tensor | None = None,
    allowed_end: Tensor | None = None,
) -> Problem:
    device = accelerator_of(emissions)
    return Problem(
        emissions,
        transitions,
        start,
        end,
        None if parents is None else as_indices("parents", parents, device),
        None if mask is None else _as_mask(mask, device),
        None if num_labels is None else as_indices("num_labels", num_labels, device),
        None if edge_types is None else as_indices("edge_types", edge_types, device),
        allowed,
        allowed_start,
        allowed_end,
    )


def with_gold(problem: Problem, labels: Tensor) -> Problem:
    """Adds a label for each node, or if `labels` is bool a set of them."""
    if not isinstance(labels, Tensor):
        check_tensor("labels", labels)
    emissions, device = problem.emissions, accelerator_of(problem.emissions)
    if labels.dtype != torch.bool:
        fields: Any = (*problem[:_LABELS], as_indices("labels", labels, device))
        return Problem(*fields)  # Quicker than `_replace`.
    if labels.shape != emissions.shape:
        raise ValueError(
            f"labels: expected integers, or bool sets of the emissions' shape "
            f"{tuple(emissions.shape)}, got bool of shape {tuple(labels.shape)}"
        )
    return problem._replace(label_sets=_move(labels, device))
