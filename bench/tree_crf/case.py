"""One CRF problem: its sizes, its trees and its seeded tensors."""

import functools
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from bench.registry import TRAINING
from bench.tree_crf.scores import STRUCTURES, draw_labels

DECODING, MARGINALS, LOG_PARTITION = "decoding", "marginals", "log-partition"
MARGINALS_TRAINING = "training through marginals"
MODES = (TRAINING, DECODING, MARGINALS, LOG_PARTITION, MARGINALS_TRAINING)

UNKNOWN = -100
FEWEST_LANES = 8  # One vector of float32, with AVX2.

# Gives the parents of one tree with that many nodes.
TreeMaker = Callable[[random.Random, int], list[int]]


def chain(rng: random.Random, nodes: int) -> list[int]:
    return list(range(-1, nodes - 1))


def star(rng: random.Random, nodes: int) -> list[int]:
    return [-1] + [0] * (nodes - 1)


def random_tree(rng: random.Random, nodes: int, deepest: int = 11) -> list[int]:
    """Each node picks a parent among those before it, and then all are renumbered at random."""
    names = rng.sample(range(nodes), nodes)
    parents, hosts = [-1] * nodes, [(names[0], 0)]
    for node in names[1:]:
        parents[node], depth = rng.choice(hosts)
        if depth + 1 < deepest:
            hosts.append((node, depth + 1))
    return parents


def pixel_tree(rng: random.Random, nodes: int) -> list[int]:
    """Spans a square image: each pixel hangs from a neighbour that is nearer to the centre."""
    side = round(nodes**0.5)
    parents = []
    for node in range(nodes):
        offsets = zip(divmod(node, side), (side, 1), strict=True)
        moves = [step if at < side // 2 else -step for at, step in offsets if at != side // 2]
        parents.append(node + rng.choice(moves) if moves else -1)
    return parents


def event_tree(rng: random.Random, nodes: int) -> list[int]:
    """Subject, object, locative, verb and preposition."""
    return [2, 2, -1, 0, 2]


class Tensors(NamedTuple):
    emissions: Tensor
    transitions: Tensor
    start: Tensor
    parents: Tensor
    mask: Tensor | None
    labels: Tensor
    has_unknown_labels: bool = False

    @property
    def scores(self) -> Sequence[Tensor]:
        return self[:3]


@dataclass(frozen=True)
class Case:
    batch: int
    nodes: int
    labels: int
    tree: TreeMaker
    tables: Literal["shared", "per edge", "per sample"] = "shared"
    own_trees: bool = False  # They differ in size too, and are padded.
    device: str = "cpu"
    structure: str | None = None  # One of `STRUCTURES`, or None for unit noise.
    unknown_share: float = 0.0  # Of the labels. Any share above zero means at least one label.

    def __str__(self) -> str:
        tree = self.tree.__name__.replace("_", " ") + (" per sample" if self.own_trees else "")
        parts = [f"B={self.batch} N={self.nodes} K={self.labels}", tree]
        parts += [f"table {self.tables}"] * (self.tables != "shared")
        parts += [self.structure or "", "unknown labels" * bool(self.unknown_share)]
        return ", ".join(filter(None, parts))

    @property
    def suits_lanes(self) -> bool:
        """Whether a CPU's vectors can hold one label of several samples."""
        is_shared = not self.own_trees and self.tables != "per sample"
        return is_shared and self.batch >= FEWEST_LANES and self.device == "cpu"

    def tensors(self, requires_grad: bool, dtype: torch.dtype = torch.float32) -> Tensors:
        """A contender's own copy of the scores."""
        drawn = _draw(self)
        emissions, transitions, start = (
            score.to(self.device, dtype, copy=True).requires_grad_(requires_grad)
            for score in drawn.scores
        )
        parents, labels = drawn.parents.to(self.device), drawn.labels.to(self.device)
        mask = None if drawn.mask is None else drawn.mask.to(self.device)
        return Tensors(emissions, transitions, start, parents, mask, labels, self.unknown_share > 0)


@functools.lru_cache(maxsize=2)  # A workload's case, and its baseline's.
def _draw(case: Case) -> Tensors:
    rng = random.Random(0)
    torch.manual_seed(0)
    batch, nodes, size = case.batch, case.nodes, case.labels
    mask = None
    if case.own_trees:
        lengths = [nodes, *(rng.randint(-(-nodes // 8), nodes) for _ in range(batch - 1))]
        parents = torch.tensor([case.tree(rng, n) + [-1] * (nodes - n) for n in lengths])
        mask = torch.arange(nodes) < torch.tensor(lengths)[:, None]
    else:
        parents = torch.tensor(case.tree(rng, nodes))
    leading = {"shared": (), "per edge": (nodes,), "per sample": (batch, nodes)}[case.tables]
    emissions, transitions, start = (
        torch.randn(shape) for shape in ((batch, nodes, size), (*leading, size, size), (size,))
    )
    labels = torch.randint(size, (batch, nodes))
    if case.structure:
        structure = STRUCTURES[case.structure]
        allowed = structure.is_allowed(torch.arange(size)[:, None], torch.arange(size))
        labels = draw_labels(rng, allowed, parents, batch)
        emissions = structure.emissions(emissions, labels)
        transitions.masked_fill_(~allowed, -math.inf)
        start.masked_fill_(~allowed[0], -math.inf)
    unknown = torch.randperm(labels.numel())[: math.ceil(case.unknown_share * labels.numel())]
    labels.view(-1)[unknown] = UNKNOWN
    return Tensors(emissions, transitions, start, parents, mask, labels)
