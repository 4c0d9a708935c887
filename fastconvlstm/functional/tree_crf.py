"""Exact inference in a CRF over a given tree, as functions of its scores."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastconvlstm.ops.arguments import check_choice, check_dtype, check_tensor
from fastconvlstm.ops.crf import op
from fastconvlstm.ops.crf.checks import REDUCTIONS
from fastconvlstm.ops.crf.problem import Problem

Parents = Tensor | Sequence[int] | Sequence[Sequence[int]]
Counts = Tensor | Sequence[int]

_INTEGER_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def as_indices(name: str, value: Any, device: torch.device | str | None) -> Tensor:
    """An int64 tensor from a tensor of any integer dtype, or from (nested) sequences of ints."""
    if not isinstance(value, Tensor):
        try:
            value = torch.as_tensor(value, device=device)
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(
                f"{name}: expected a tensor or a rectangular sequence of ints, "
                f"got {type(value).__name__} ({error})"
            ) from None
    if value.dtype == torch.int64:
        return value
    if value.numel() > 0:
        check_dtype(name, value, _INTEGER_DTYPES)
    return value.long()


def _problem(
    emissions: Tensor,
    transitions: Tensor,
    parents: Parents,
    start: Tensor | None,
    mask: Tensor | None,
    num_labels: Counts | None,
    labels: Tensor | None = None,
) -> Problem:
    device = emissions.device if isinstance(emissions, Tensor) else None
    return Problem(
        emissions,
        transitions,
        start,
        as_indices("parents", parents, device),
        mask,
        None if num_labels is None else as_indices("num_labels", num_labels, device),
        None if labels is None else as_indices("labels", labels, device),
    )


def tree_crf_loss(
    emissions: Tensor,
    transitions: Tensor,
    parents: Parents,
    labels: Tensor,
    *,
    start: Tensor | None = None,
    mask: Tensor | None = None,
    num_labels: Counts | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The negative log-likelihood of `labels`.

    A labelling scores the sum of its nodes' emissions, its edges' transitions and its roots'
    start scores. A score of ``-inf`` forbids whatever uses it. Results are float32, or float64
    if any score is.

    Args:
        emissions: (B, N, K), the score of each label at each node.
        transitions: indexed ``[..., parent_label, child_label]``. (K, K) for one shared table,
            (N, K, K) for a table per edge, indexed by the child, or (B, N, K, K).
        parents: (N,) or (B, N), each node's parent or -1 for a root, in any order.
        labels: (B, N). A label of -100 is unknown, and is summed out.
        start: (K,) or (N, K), added at the roots.
        mask: (B, N) bool. A False node is never read, and its children become roots.
        num_labels: (N,), each node's count of labels. Emissions past it are ignored.
        reduction: ``"mean"`` or ``"sum"`` over the batch, or ``"none"``.

    Returns:
        A scalar, or (B,). Forbidden labels give a loss of ``inf`` and add to no gradient.

    Example:
        >>> emissions, transitions = torch.randn(8, 3, 5), torch.randn(5, 5)
        >>> loss = tree_crf_loss(emissions, transitions, [-1, 0, 0], torch.randint(5, (8, 3)))
    """
    check_choice("reduction", reduction, REDUCTIONS)
    check_tensor("labels", labels)
    problem = _problem(emissions, transitions, parents, start, mask, num_labels, labels)
    return op.value(problem, reduction)


def tree_crf_log_partition(
    emissions: Tensor,
    transitions: Tensor,
    parents: Parents,
    *,
    start: Tensor | None = None,
    mask: Tensor | None = None,
    num_labels: Counts | None = None,
) -> Tensor:
    """The log of the summed exponentials of all labellings' scores.

    The arguments are those of :func:`tree_crf_loss`.

    Returns:
        (B,), with ``-inf`` for a sample whose every labelling is forbidden.

    Example:
        >>> tree_crf_log_partition(torch.zeros(1, 3, 2), torch.zeros(2, 2), [-1, 0, 0]).exp()
        tensor([8.])
    """
    return op.value(_problem(emissions, transitions, parents, start, mask, num_labels))


def tree_crf_marginals(
    emissions: Tensor,
    transitions: Tensor,
    parents: Parents,
    *,
    start: Tensor | None = None,
    mask: Tensor | None = None,
    num_labels: Counts | None = None,
) -> Tensor:
    """The probability of each label at each node.

    The arguments are those of :func:`tree_crf_loss`.

    Returns:
        (B, N, K), with zeros at absent nodes and in samples whose every labelling is forbidden.

    Example:
        >>> tree_crf_marginals(torch.zeros(1, 1, 2), torch.zeros(2, 2), [-1])
        tensor([[[0.5000, 0.5000]]])
    """
    return op.marginals(_problem(emissions, transitions, parents, start, mask, num_labels))


def tree_crf_decode(
    emissions: Tensor,
    transitions: Tensor,
    parents: Parents,
    *,
    start: Tensor | None = None,
    mask: Tensor | None = None,
    num_labels: Counts | None = None,
) -> Tensor:
    """The labelling with the highest score. Ties go to the lowest label, root first.

    The arguments are those of :func:`tree_crf_loss`.

    Returns:
        (B, N) int64, with -1 at absent nodes and in samples whose best score is not finite.

    Example:
        >>> tree_crf_decode(torch.tensor([[[0.0, 2], [1, 0]]]), 5 * torch.eye(2), [-1, 0])
        tensor([[1, 1]])
    """
    return op.decode(_problem(emissions, transitions, parents, start, mask, num_labels))
