"""A CRF layer over sequences."""

import torch
from torch import Tensor, nn

from fastconvlstm.nn.crf import CRFBase, Shape
from fastconvlstm.ops.arguments import check_count
from fastconvlstm.ops.crf.inputs import Indices
from fastconvlstm.ops.crf.problem import Problem


class ChainCRF(CRFBase):
    """A linear-chain conditional random field, for tagging sequences.

    Every method takes `emissions` (B, N, K), batch first, and the keywords `mask`, (B, N), bool or
    integer, and `edge_types`, (N,) or (B, N). The positions that the mask keeps form the chain,
    wherever they lie, and the others are never read.

    Constraints are buffers beside the scores, so an optimiser never sees ``-inf``.
    :func:`fastconvlstm.tag_constraints` makes those of the usual tagging schemes.

    Args:
        num_labels: K.
        allowed: bool, (K, K) or (E, K, K). False forbids a pair ``[previous_label, label]``.
        allowed_start: bool, (K,). False forbids a label at the first position.
        allowed_end: bool, (K,). False forbids a label at the last position.
        num_edge_types: E, for a table per type of step. Each call then brings `edge_types`, the
            type of the step into each position.

    Attributes:
        transitions: (K, K) or (E, K, K), indexed ``[..., previous_label, label]``.
        start: (K,), the score of the first label.
        end: (K,), the score of the last label. All three start at zero.

    Example:
        >>> tags = ["O", "B-PER", "I-PER"]
        >>> crf = ChainCRF(len(tags), **fastconvlstm.tag_constraints(tags, "BIO"))
        >>> emissions = torch.tensor([[[0.0, 1, 2], [9, 9, 9], [0, 0, 1]]])
        >>> mask = torch.tensor([[1, 0, 1]])
        >>> crf(emissions, torch.tensor([[1, -100, 2]]), mask=mask).backward()
        >>> crf.decode(emissions, mask=mask)
        tensor([[ 1, -1,  2]])
    """

    allowed_start: Tensor | None
    allowed_end: Tensor | None

    def __init__(
        self,
        num_labels: int,
        *,
        allowed: Tensor | None = None,
        allowed_start: Tensor | None = None,
        allowed_end: Tensor | None = None,
        num_edge_types: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_count("num_labels", num_labels)
        self.num_labels = size = int(num_labels)
        self.num_edge_types = num_edge_types
        shapes: list[Shape] = [(size, size)]
        if num_edge_types is not None:
            check_count("num_edge_types", num_edge_types)
            shapes.append((num_edge_types, size, size))
        self.transitions = nn.Parameter(torch.empty(shapes[-1], device=device, dtype=dtype))
        self.start = nn.Parameter(torch.empty(size, device=device, dtype=dtype))
        self.end = nn.Parameter(torch.empty(size, device=device, dtype=dtype))
        self._add_constraint("allowed", allowed, shapes)
        self._add_constraint("allowed_start", allowed_start, [(size,)])
        self._add_constraint("allowed_end", allowed_end, [(size,)])
        self.reset_parameters()

    def _problem(  # type: ignore[override]
        self, emissions: Tensor, *, mask: Tensor | None = None, edge_types: Indices | None = None
    ) -> Problem:
        return self._make_problem(
            emissions,
            None,
            edge_types,
            start=self.start,
            end=self.end,
            mask=mask,
            allowed_start=self._buffers["allowed_start"],
            allowed_end=self._buffers["allowed_end"],
        )

    def extra_repr(self) -> str:
        types = "" if self.num_edge_types is None else f", num_edge_types={self.num_edge_types}"
        return f"{self.num_labels}{types}"
