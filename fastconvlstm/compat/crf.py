"""pytorch-crf's ``CRF``, over the same code as `ChainCRF`."""

import itertools

import torch
from torch import Tensor, nn

from fastconvlstm.ops.arguments import check_tensor
from fastconvlstm.ops.crf import op
from fastconvlstm.ops.crf.inputs import make_problem, with_gold
from fastconvlstm.ops.crf.lowering import present_nodes
from fastconvlstm.ops.crf.problem import Problem


class CRF(nn.Module):
    """A linear-chain CRF with the arguments, results and state dict of ``torchcrf.CRF``.

    A mask may also have holes or left padding: the live steps then form the chain, and the others
    are never read. A tag of -100 is unknown, and scores of ``-inf`` are true constraints.

    Args:
        num_tags: the number of tags, K.
        batch_first: whether inputs are (B, T, ...) and not (T, B, ...).

    Attributes:
        start_transitions: (K,), the score of a chain's first tag.
        end_transitions: (K,), the score of its last.
        transitions: (K, K), indexed ``[from, to]``.

    Example:
        >>> crf = CRF(5)
        >>> emissions, tags = torch.randn(7, 2, 5), torch.randint(5, (7, 2))
        >>> loss = -crf(emissions, tags)
        >>> [len(chain) for chain in crf.decode(emissions)]
        [7, 7]
    """

    def __init__(self, num_tags: int, batch_first: bool = False) -> None:
        if num_tags <= 0:
            raise ValueError(f"invalid number of tags: {num_tags}")
        super().__init__()
        self.num_tags = num_tags
        self.batch_first = batch_first
        self.start_transitions = nn.Parameter(torch.empty(num_tags))
        self.end_transitions = nn.Parameter(torch.empty(num_tags))
        self.transitions = nn.Parameter(torch.empty(num_tags, num_tags))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for scores in (self.start_transitions, self.end_transitions, self.transitions):
            nn.init.uniform_(scores, -0.1, 0.1)

    def extra_repr(self) -> str:
        return f"num_tags={self.num_tags}"

    def forward(
        self, emissions: Tensor, tags: Tensor, mask: Tensor | None = None, reduction: str = "sum"
    ) -> Tensor:
        """The log-likelihood of `tags`, which is minus the loss.

        Args:
            emissions: (T, B, K), or (B, T, K) if `batch_first`.
            tags: (T, B) or (B, T).
            mask: like `tags`, true or nonzero at live steps.
            reduction: ``"none"``, ``"sum"``, ``"mean"`` (over chains) or ``"token_mean"``.
        """
        self._check(emissions, tags=tags, mask=mask)
        if reduction not in ("none", "sum", "mean", "token_mean"):
            raise ValueError(f"invalid reduction: {reduction}")
        problem = self._problem(emissions, mask)
        if tags.dtype == torch.bool:  # To the op, those would be sets of tags.
            tags = tags.long()
        problem = with_gold(problem, self._by_chain(tags))
        if reduction != "token_mean":
            return -op.value(problem, reduction)
        return -op.value(problem, "sum") / present_nodes(problem).sum().clamp(min=1)

    def decode(self, emissions: Tensor, mask: Tensor | None = None) -> list[list[int]]:
        """The best tags of each chain's live steps. An impossible chain's are all -1."""
        best = self.decode_padded(emissions, mask).tolist()
        if mask is None:
            return best
        chains = zip(best, (mask if self.batch_first else mask.T).tolist(), strict=True)
        return [list(itertools.compress(*chain)) for chain in chains]

    def decode_padded(self, emissions: Tensor, mask: Tensor | None = None) -> Tensor:
        """The best tags as a tensor, (B, T) with -1 at masked steps, for compiling and export."""
        self._check(emissions, mask=mask)
        # Rooted at its last step, a chain breaks ties as pytorch-crf does.
        return op.decode(self._problem(emissions, mask, reverse=True))

    def _check(self, emissions: Tensor, **by_step: Tensor | None) -> None:
        """The messages are those that callers of pytorch-crf may match."""
        check_tensor("emissions", emissions)
        if emissions.dim() != 3:
            raise ValueError(f"emissions must have dimension of 3, got {emissions.dim()}")
        first, second, size = emissions.shape
        if size != self.num_tags:
            raise ValueError(f"expected last dimension of emissions is {self.num_tags}, got {size}")
        for name, tensor in by_step.items():
            if tensor is not None or name == "tags":
                check_tensor(name, tensor, emissions.device)
            if tensor is not None and tensor.shape != (first, second):
                raise ValueError(
                    f"the first two dimensions of emissions and {name} must match, "
                    f"got {(first, second)} and {tuple(tensor.shape)}"
                )

    def _by_chain(self, tensor: Tensor) -> Tensor:
        """Batch first. The kernels would make the copy too, but once for each pass."""
        return tensor if self.batch_first else tensor.transpose(0, 1).contiguous()

    def _problem(self, emissions: Tensor, mask: Tensor | None, reverse: bool = False) -> Problem:
        # pytorch-crf's arithmetic takes integer scores and float masks.
        if not emissions.is_floating_point() and not emissions.is_complex():
            emissions = emissions.to(self.transitions.dtype)
        if mask is not None and mask.is_floating_point():
            mask = mask.bool()
        emissions = self._by_chain(emissions)
        mask = None if mask is None else self._by_chain(mask)
        table: Tensor = self.transitions
        start, end = self.start_transitions, self.end_transitions
        if reverse:
            table, start, end = table.detach().T.contiguous(), end, start
        problem = make_problem(emissions, table, None, start=start, end=end, mask=mask)
        return problem._replace(reverse=True) if reverse else problem
