"""One CRF problem: its sizes, its trees and its seeded tensors."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

TRAINING, DECODING, MARGINALS, LOG_PARTITION = "training", "decoding", "marginals", "log-partition"
MARGINALS_TRAINING = "training through marginals"
MODES = (TRAINING, DECODING, MARGINALS, LOG_PARTITION, MARGINALS_TRAINING)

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

    def __str__(self) -> str:
        tree = self.tree.__name__.replace("_", " ") + (" per sample" if self.own_trees else "")
        tables = "" if self.tables == "shared" else f", table {self.tables}"
        return f"B={self.batch} N={self.nodes} K={self.labels}, {tree}{tables}"

    def tensors(self, requires_grad: bool, dtype: torch.dtype = torch.float32) -> Tensors:
        rng = random.Random(0)
        torch.manual_seed(0)
        batch, nodes, size = self.batch, self.nodes, self.labels
        mask = None
        if self.own_trees:
            lengths = [nodes, *(rng.randint(-(-nodes // 8), nodes) for _ in range(batch - 1))]
            parents = torch.tensor([self.tree(rng, n) + [-1] * (nodes - n) for n in lengths])
            mask = (torch.arange(nodes) < torch.tensor(lengths)[:, None]).to(self.device)
        else:
            parents = torch.tensor(self.tree(rng, nodes))
        leading = {"shared": (), "per edge": (nodes,), "per sample": (batch, nodes)}[self.tables]
        emissions, transitions, start = (
            torch.randn(shape).to(self.device, dtype).requires_grad_(requires_grad)
            for shape in ((batch, nodes, size), (*leading, size, size), (size,))
        )
        labels = torch.randint(size, (batch, nodes)).to(self.device)
        return Tensors(emissions, transitions, start, parents.to(self.device), mask, labels)
