"""Scores with the structure of real models, in place of noise."""

import random
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


def node_depths(parents: Tensor) -> Tensor:
    """By pointer doubling, with one more node as every root's ancestor."""
    ancestors = torch.cat([parents, parents.new_full([1], -1)])
    depths = (ancestors >= 0).long()
    ancestors %= len(ancestors)
    while (further := depths.index_select(0, ancestors)).any():
        depths, ancestors = depths + further, ancestors.index_select(0, ancestors)
    return depths[:-1]


def as_forest(parents: Tensor, batch: int) -> Tensor:
    """Joins the trees of a batch, (N,) or (B, N), into one forest of B N nodes."""
    offsets = parents.shape[-1] * torch.arange(batch, device=parents.device)[:, None]
    return torch.where(parents < 0, -1, parents + offsets).flatten()


# These take the parent's label and the child's, and say whether the pair is allowed. A root is
# allowed the labels that may follow label 0.


def any_pair(parent: Tensor, child: Tensor) -> Tensor:
    return (parent >= 0) & (child >= 0)


def left_to_right(parent: Tensor, child: Tensor) -> Tensor:
    return (child == parent) | (child == parent + 1)


def banded(parent: Tensor, child: Tensor) -> Tensor:
    return (child - parent).abs() <= 2


def bioul(parent: Tensor, child: Tensor) -> Tensor:
    """Label 0 is O, and each type of entity then has a U, an L, an I and a B."""
    is_open = (parent > 0) & ((parent - 1) % 4 >= 2)
    continues = (child > 0) & torch.isin((child - 1) % 4, torch.tensor([1, 2]))
    same_type = (parent - 1) // 4 == (child - 1) // 4
    return torch.where(is_open, continues & same_type, ~continues)


# These take unit noise, (B, N, K), and the true labels, and give the emissions.


def noisy(noise: Tensor, labels: Tensor) -> Tensor:
    return noise


def confident(noise: Tensor, labels: Tensor) -> Tensor:
    """A trained network's: the true label leads by 20 at all but one node in 16."""
    is_sure = torch.arange(labels.shape[1]) % 16 > 0
    return noise.scatter_add(2, labels[..., None], 20.0 * is_sure[:, None].expand_as(noise))


def gaussian(noise: Tensor, labels: Tensor) -> Tensor:
    """Log-densities of a noisy measurement of the label, which fall with the distance squared."""
    measured = labels[..., None] + noise[..., :1]
    return -((measured - torch.arange(noise.shape[2])) ** 2) / 2


class Structure(NamedTuple):
    is_allowed: Callable[[Tensor, Tensor], Tensor]
    emissions: Callable[[Tensor, Tensor], Tensor]


STRUCTURES = {
    "confident": Structure(any_pair, confident),
    "left-to-right": Structure(left_to_right, noisy),
    "banded": Structure(banded, noisy),
    "Gaussian": Structure(banded, gaussian),
    "constrained": Structure(bioul, noisy),
    "constrained and confident": Structure(bioul, confident),
}


def draw_labels(rng: random.Random, allowed: Tensor, parents: Tensor, batch: int) -> Tensor:
    """Walks down each tree, and picks any label that is allowed under the parent's."""
    choices = [row.nonzero()[:, 0].tolist() for row in allowed]
    forest = as_forest(parents, batch)
    parent_of = forest.tolist()
    labels = [0] * (len(forest) + 1)  # The last is the label of every root's parent, -1.
    for node in node_depths(forest).argsort().tolist():
        labels[node] = rng.choice(choices[labels[parent_of[node]]])
    return torch.tensor(labels[:-1]).view(batch, -1)
