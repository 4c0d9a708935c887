"""What the tree's and the chain's CRF layers share: their queries, and their constraints."""

import abc
import math
from typing import Any

import torch
from torch import Tensor, nn

from fastconvlstm.ops.arguments import check_dtype, check_tensor
from fastconvlstm.ops.crf import op, scoring
from fastconvlstm.ops.crf.inputs import Indices, as_tensor, make_problem, with_gold
from fastconvlstm.ops.crf.problem import Problem

Shape = tuple[int, ...]


class CRFBase(nn.Module, abc.ABC):
    """The methods of :class:`ChainCRF` and :class:`TreeCRF`.

    Each takes `emissions` (B, N, K), and as `structure` the keyword arguments that the subclass
    lists. See the function of the same name in :mod:`fastconvlstm.functional` for the details.
    """

    num_labels: int
    num_edge_types: int | None
    transitions: nn.Parameter
    allowed: Tensor | None

    def __init__(self) -> None:
        super().__init__()
        # Copies on the CPU of the buffers as they were given, since `to_empty` loses their values.
        self._given: dict[str, Tensor | None] = {}
        self._constraint_shapes: dict[str, list[Shape]] = {}

    def forward(
        self, emissions: Tensor, labels: Tensor, *, reduction: str = "mean", **structure: Any
    ) -> Tensor:
        """The negative log-likelihood of `labels`: (B, N) with -100 if unknown, or bool sets."""
        return op.value(with_gold(self._problem(emissions, **structure), labels), reduction)

    def log_partition(self, emissions: Tensor, **structure: Any) -> Tensor:
        """The log of the normaliser, (B,)."""
        return op.value(self._problem(emissions, **structure))

    def score(self, emissions: Tensor, labels: Tensor, **structure: Any) -> Tensor:
        """The scores of given labellings: (B,) for `labels` (B, N), or (B, S) for (B, S, N)."""
        return scoring.score(self._problem(emissions, **structure), labels)

    def marginals(self, emissions: Tensor, **structure: Any) -> Tensor:
        """The probability of each label at each node, (B, N, K)."""
        return op.marginals(self._problem(emissions, **structure))

    def pair_marginals(self, emissions: Tensor, **structure: Any) -> Tensor:
        """The probability of each pair of labels on the edge into each node, (B, N, K, K)."""
        return op.pair_marginals(self._problem(emissions, **structure))

    def entropy(self, emissions: Tensor, **structure: Any) -> Tensor:
        """The entropy of the distribution over labellings, (B,), in nats."""
        return op.entropy(self._problem(emissions, **structure))

    def decode(self, emissions: Tensor, **structure: Any) -> Tensor:
        """The best labelling, (B, N) int64, with -1 at masked nodes."""
        return op.decode(self._problem(emissions, **structure))

    def topk(self, emissions: Tensor, k: int, **structure: Any) -> tuple[Tensor, Tensor]:
        """The scores (B, k) and labels (B, k, N) of the `k` best labellings."""
        return op.topk(self._problem(emissions, **structure), k)

    def sample(
        self,
        emissions: Tensor,
        num_samples: int,
        generator: torch.Generator | None = None,
        **structure: Any,
    ) -> Tensor:
        """Random labellings, (B, num_samples, N) int64."""
        return op.sample(self._problem(emissions, **structure), num_samples, generator)

    def reset_parameters(self) -> None:
        """Zeroes the scores, and restores the tree and constraints that the constructor got."""
        for scores in self.parameters(recurse=False):
            nn.init.zeros_(scores)
        for name in self._given:
            self._restore(name)

    @abc.abstractmethod
    def _problem(self, emissions: Tensor, **structure: Any) -> Problem: ...

    def _make_problem(
        self, emissions: Tensor, parents: Indices | None, edge_types: Indices | None, **others: Any
    ) -> Problem:
        if (edge_types is None) != (self.num_edge_types is None):
            expected = "None" if self.num_edge_types is None else "a type for each node"
            raise ValueError(
                f"edge_types: expected {expected}, as num_edge_types is {self.num_edge_types}, "
                f"got {type(edge_types).__name__}"
            )
        transitions: Tensor = self.transitions
        allowed = self._buffers["allowed"]  # As an attribute, a buffer takes a microsecond.
        if allowed is not None and allowed.dim() == 3:  # The kernels take one for all tables.
            transitions, allowed = torch.where(allowed, transitions, -math.inf), None
        problem = make_problem(
            emissions, transitions, parents, edge_types=edge_types, allowed=allowed, **others
        )
        if emissions.dim() != 3 or emissions.shape[2] != self.num_labels:
            raise ValueError(
                f"emissions: expected shape (batch, nodes, {self.num_labels}), "
                f"got {tuple(emissions.shape)}"
            )
        return problem

    def _add_buffer(self, name: str, value: Tensor | None) -> None:
        """Registers a buffer, which `reset_parameters` fills."""
        self._given[name] = value if value is None or value.is_meta else value.to("cpu", copy=True)
        self.register_buffer(name, None)

    def _add_constraint(self, name: str, value: Any, shapes: list[Shape]) -> None:
        self._constraint_shapes[name] = shapes
        self._add_buffer(name, self._as_constraint(name, value))

    def _as_constraint(self, name: str, value: Any) -> Tensor | None:
        if value is None:
            return None
        allowed, shapes = as_tensor(name, value), self._constraint_shapes[name]
        check_tensor(name, allowed)
        check_dtype(name, allowed, (torch.bool,))
        if allowed.shape not in shapes:
            expected = " or ".join(map(str, shapes))
            raise ValueError(f"{name}: expected shape {expected}, got {tuple(allowed.shape)}")
        return allowed

    def _restore(self, name: str) -> None:
        given, device = self._given[name], self.transitions.device
        if given is not None and given.is_meta and device.type != "meta":
            raise ValueError(
                f"{name}: expected values to restore, got a tensor on the meta device; "
                "give the constructor a list, or a tensor made with device='cpu'"
            )
        self._buffers[name] = None if given is None else given.to(device, copy=True)

    def __setattr__(self, name: str, value: Any) -> None:
        """Checks a constraint that is set later, and moves it to the scores' device."""
        if name in self.__dict__.get("_constraint_shapes", ()):
            value = self._as_constraint(name, value)
            if value is not None and not (value.is_meta or self.transitions.is_meta):
                value = value.to(self.transitions.device)
        super().__setattr__(name, value)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *others: Any, **options: Any
    ) -> None:
        """Takes the constraints that a checkpoint has, and keeps its own where that has none."""
        for name in self._constraint_shapes:
            key, own = prefix + name, getattr(self, name)
            if key in state_dict:
                # A fresh buffer, since the present one may be a tensor that the caller still uses.
                stored = self._as_constraint(name, state_dict[key])
                self._buffers[name] = (
                    None if stored is None else stored.to(self.transitions.device, copy=True)
                )
            elif own is not None:
                # A copy, since with `assign=True` it becomes the buffer, beside the loaded scores.
                given, scores = self._given[name], state_dict.get(prefix + "transitions", own)
                state_dict[key] = (own if given is None else given).to(scores.device, copy=True)
        super()._load_from_state_dict(state_dict, prefix, *others, **options)
