"""pytorch-crf's ``CRF``, over the tree op."""

import itertools

import torch
from torch import Tensor, nn

from fastconvlstm.functional import tree_crf_decode, tree_crf_loss
from fastconvlstm.ops.arguments import check_tensor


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
            mask: like `tags`, bool or uint8, true at live steps.
            reduction: ``"none"``, ``"sum"``, ``"mean"`` (over chains) or ``"token_mean"``.
        """
        self._check(emissions, tags=tags, mask=mask)
        if reduction not in ("none", "sum", "mean", "token_mean"):
            raise ValueError(f"invalid reduction: {reduction}")
        scores, parents, live = self._as_trees(emissions, mask)
        loss = tree_crf_loss(
            scores,
            self.transitions.T,
            parents,
            tags if self.batch_first else tags.T,
            start=self.end_transitions,
            mask=live,
            reduction="sum" if reduction == "token_mean" else reduction,
        )
        if reduction == "token_mean":
            loss = loss / (max(tags.numel(), 1) if live is None else live.sum().clamp(min=1))
        return -loss

    @torch.no_grad()
    def decode(self, emissions: Tensor, mask: Tensor | None = None) -> list[list[int]]:
        """The best tags of each chain's live steps. An impossible chain's are all -1."""
        self._check(emissions, mask=mask)
        scores, parents, live = self._as_trees(emissions, mask)
        best = tree_crf_decode(
            scores, self.transitions.T, parents, start=self.end_transitions, mask=live
        )
        if live is None:
            return best.tolist()
        chains = zip(best.tolist(), live.tolist(), strict=True)
        return [list(itertools.compress(*chain)) for chain in chains]

    def _check(self, emissions: Tensor, **by_step: Tensor | None) -> None:
        """The messages are those that callers of pytorch-crf may match."""
        check_tensor("emissions", emissions)
        if emissions.dim() != 3:
            raise ValueError(f"emissions must have dimension of 3, got {emissions.dim()}")
        if emissions.shape[2] != self.num_tags:
            raise ValueError(
                f"expected last dimension of emissions is {self.num_tags}, got {emissions.shape[2]}"
            )
        for name, tensor in by_step.items():
            if tensor is not None or name == "tags":
                check_tensor(name, tensor, emissions.device)
            if tensor is not None and tensor.shape != emissions.shape[:2]:
                raise ValueError(
                    f"the first two dimensions of emissions and {name} must match, "
                    f"got {tuple(emissions.shape[:2])} and {tuple(tensor.shape)}"
                )

    def _as_trees(
        self, emissions: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Roots each chain at its last step, which breaks ties as pytorch-crf does.

        The op then adds the end scores, and the start scores go into the first step's emissions.
        """
        if not self.batch_first:
            emissions, mask = emissions.transpose(0, 1), None if mask is None else mask.T
        batch, steps, _ = emissions.shape
        dtype = torch.promote_types(emissions.dtype, self.start_transitions.dtype)
        dtype = torch.promote_types(dtype, torch.float32)
        scores = emissions.to(dtype, memory_format=torch.contiguous_format, copy=True)
        step = torch.arange(steps, device=emissions.device)
        live = None if mask is None else mask.bool()
        if live is None or steps == 0:
            scores[:, :1] += self.start_transitions
            return scores, torch.where(step + 1 < steps, step + 1, -1), live

        # The first live step from each step on, or `steps` if there is none.
        upcoming = torch.where(live, step, steps).flip(1).cummin(1).values.flip(1)
        firsts = upcoming[:, :1, None].clamp(max=steps - 1).expand(batch, 1, self.num_tags)
        scores.scatter_add_(1, firsts, self.start_transitions.to(dtype).expand_as(firsts))
        parents = nn.functional.pad(upcoming[:, 1:], (0, 1), value=steps)
        return scores, parents.masked_fill(parents == steps, -1), live
