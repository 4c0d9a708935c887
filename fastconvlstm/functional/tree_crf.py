"""Exact inference in a CRF over a given tree or a chain, as functions of its scores."""

from typing import TypedDict

import torch
from torch import Tensor
from typing_extensions import Unpack

from fastconvlstm.ops.crf import op, scoring
from fastconvlstm.ops.crf.inputs import Counts, Indices, make_problem, with_gold


class Options(TypedDict, total=False):
    """The keyword arguments that every function takes. See :func:`tree_crf_loss`."""

    start: Tensor | None
    end: Tensor | None
    mask: Tensor | None
    num_labels: Counts | None
    edge_types: Indices | None


def tree_crf_loss(
    emissions: Tensor,
    transitions: Tensor,
    parents: Indices | None,
    labels: Tensor,
    *,
    start: Tensor | None = None,
    end: Tensor | None = None,
    mask: Tensor | None = None,
    num_labels: Counts | None = None,
    edge_types: Indices | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The negative log-likelihood of `labels`.

    A labelling scores the sum of its nodes' emissions, its edges' transitions and its roots'
    start scores. A score of ``-inf`` forbids whatever uses it. Results are float32, or float64
    if any score is.

    Args:
        emissions: (B, N, K), the score of each label at each node.
        transitions: indexed ``[..., parent_label, child_label]``. (K, K) for one shared table,
            (N, K, K) for a table per edge, indexed by the child, or (B, N, K, K). Beside
            `edge_types` it is (E, K, K), a table per type.
        parents: (N,) or (B, N), each node's parent or -1 for a root, in any order. None makes a
            chain, in which a node's parent is the last node before it that is not masked.
        labels: (B, N) integers, where -100 is an unknown label and is summed out. Or (B, N, K)
            bool, the set of labels that each node may have.
        start: (K,), or in a tree also (N, K), added at the roots.
        end: (K,), added at the last node of a chain.
        mask: (B, N), bool or integer. A node where it is 0 is never read. In a tree its children
            become roots, and in a chain its neighbours are joined.
        num_labels: (N,), each node's count of labels. Emissions past it are ignored.
        edge_types: (N,) or (B, N), the table of the edge from each node's parent. A root's type
            is never read.
        reduction: ``"mean"`` or ``"sum"`` over the batch, or ``"none"``.

    Returns:
        A scalar, or (B,). Forbidden labels give a loss of ``inf`` and add to no gradient.

    Example:
        >>> emissions, transitions = torch.randn(8, 3, 5), torch.randn(5, 5)
        >>> loss = tree_crf_loss(emissions, transitions, [-1, 0, 0], torch.randint(5, (8, 3)))
    """
    problem = make_problem(
        emissions,
        transitions,
        parents,
        start=start,
        end=end,
        mask=mask,
        num_labels=num_labels,
        edge_types=edge_types,
    )
    return op.value(with_gold(problem, labels), reduction)


def tree_crf_log_partition(
    emissions: Tensor, transitions: Tensor, parents: Indices | None, **options: Unpack[Options]
) -> Tensor:
    """The log of the summed exponentials of all labellings' scores.

    The arguments are those of :func:`tree_crf_loss`.

    Returns:
        (B,), with ``-inf`` for a sample whose every labelling is forbidden.

    Example:
        >>> tree_crf_log_partition(torch.zeros(1, 3, 2), torch.zeros(2, 2), [-1, 0, 0]).exp()
        tensor([8.])
    """
    return op.value(make_problem(emissions, transitions, parents, **options))


def tree_crf_score(
    emissions: Tensor,
    transitions: Tensor,
    parents: Indices | None,
    labels: Tensor,
    **options: Unpack[Options],
) -> Tensor:
    """The score of given labellings, which is their log-probability plus the log-partition.

    `labels` is (B, N), or (B, S, N) for S labellings of each sample, and has no unknown label. The
    other arguments are those of :func:`tree_crf_loss`.

    Returns:
        (B,) or (B, S). A labelling that is forbidden, or is -1 throughout, scores ``-inf``.

    Example:
        >>> tree_crf_score(torch.ones(1, 2, 2), 5 * torch.eye(2), [-1, 0], torch.tensor([[1, 1]]))
        tensor([7.])
    """
    return scoring.score(make_problem(emissions, transitions, parents, **options), labels)


def tree_crf_marginals(
    emissions: Tensor, transitions: Tensor, parents: Indices | None, **options: Unpack[Options]
) -> Tensor:
    """The probability of each label at each node.

    The arguments are those of :func:`tree_crf_loss`.

    Returns:
        (B, N, K), with zeros at absent nodes and in samples whose every labelling is forbidden.

    Example:
        >>> tree_crf_marginals(torch.zeros(1, 1, 2), torch.zeros(2, 2), [-1])
        tensor([[[0.5000, 0.5000]]])
    """
    return op.marginals(make_problem(emissions, transitions, parents, **options))


def tree_crf_pair_marginals(
    emissions: Tensor, transitions: Tensor, parents: Indices | None, **options: Unpack[Options]
) -> Tensor:
    """The probability of each pair of labels on the edge from each node's parent.

    The arguments are those of :func:`tree_crf_loss`.

    Returns:
        (B, N, K, K), indexed ``[sample, child, parent_label, child_label]``. It is zero at roots,
        at absent nodes and in samples whose every labelling is forbidden.

    Example:
        >>> tree_crf_pair_marginals(torch.zeros(1, 2, 2), torch.eye(2).log(), [-1, 0])[0, 1]
        tensor([[0.5000, 0.0000],
                [0.0000, 0.5000]])
    """
    return op.pair_marginals(make_problem(emissions, transitions, parents, **options))


def tree_crf_entropy(
    emissions: Tensor, transitions: Tensor, parents: Indices | None, **options: Unpack[Options]
) -> Tensor:
    """The entropy of the distribution over whole labellings, in nats.

    The arguments are those of :func:`tree_crf_loss`.

    Returns:
        (B,), with 0 for a sample whose every labelling is forbidden.

    Example:
        >>> tree_crf_entropy(torch.zeros(1, 3, 2), torch.eye(2).log(), [-1, 0, 0])
        tensor([0.6931])
    """
    return op.entropy(make_problem(emissions, transitions, parents, **options))


def tree_crf_decode(
    emissions: Tensor, transitions: Tensor, parents: Indices | None, **options: Unpack[Options]
) -> Tensor:
    """The labelling with the highest score. Ties go to the lowest label, root first.

    The arguments are those of :func:`tree_crf_loss`.

    Returns:
        (B, N) int64, with -1 at absent nodes and in samples whose best score is not finite.

    Example:
        >>> tree_crf_decode(torch.tensor([[[0.0, 2], [1, 0]]]), 5 * torch.eye(2), [-1, 0])
        tensor([[1, 1]])
    """
    return op.decode(make_problem(emissions, transitions, parents, **options))


def tree_crf_topk(
    emissions: Tensor,
    transitions: Tensor,
    parents: Indices | None,
    k: int,
    **options: Unpack[Options],
) -> tuple[Tensor, Tensor]:
    """The `k` labellings with the highest scores, best first.

    The other arguments are those of :func:`tree_crf_loss`.

    Returns:
        Their scores, (B, k), and their labels, (B, k, N) int64 with -1 at absent nodes. Past the
        labellings that are not forbidden, scores are ``-inf`` and labels are -1. The scores have no
        gradient; :func:`tree_crf_score` gives them with one.

    Example:
        >>> tree_crf_topk(torch.tensor([[[0.0, 2], [1, 0]]]), 5 * torch.eye(2), [-1, 0], 2)
        (tensor([[7., 6.]]), tensor([[[1, 1],
                 [0, 0]]]))
    """
    return op.topk(make_problem(emissions, transitions, parents, **options), k)


def tree_crf_sample(
    emissions: Tensor,
    transitions: Tensor,
    parents: Indices | None,
    num_samples: int,
    generator: torch.Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Draws `num_samples` independent labellings of each sample, each with its probability.

    The noise comes from `generator`, on the scores' device, or else from torch's default one. The
    other arguments are those of :func:`tree_crf_loss`.

    Returns:
        (B, num_samples, N) int64, with -1 at absent nodes and in samples whose log-partition is
        not finite.

    Example:
        >>> tree_crf_sample(torch.randn(8, 3, 5), torch.randn(5, 5), [-1, 0, 0], 10).shape
        torch.Size([8, 10, 3])
    """
    return op.sample(
        make_problem(emissions, transitions, parents, **options), num_samples, generator
    )
