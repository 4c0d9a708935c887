"""Tags the nodes of random trees, with and without a tree CRF.

A node's tag tends to follow from its parent's, and its own features show it only through noise.
A classifier sees one node at a time; the CRF also weighs every other node of the tree.
"""

import argparse
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastconvlstm import TreeCRF

TAGS, MOST_NODES, NOISE = 6, 40, 0.6


class Trees(NamedTuple):
    features: Tensor  # (batch, nodes, TAGS)
    parents: Tensor  # (batch, nodes)
    mask: Tensor  # (batch, nodes), False in the padding.
    tags: Tensor  # (batch, nodes)


def random_trees(batch: int) -> Trees:
    """Nine times in ten, a child has the tag after its parent's."""
    parents = (torch.rand(batch, MOST_NODES) * torch.arange(MOST_NODES)).long()
    parents[:, 0] = -1
    tags = torch.randint(TAGS, (batch, MOST_NODES))
    for node in range(1, MOST_NODES):
        following = (tags[torch.arange(batch), parents[:, node]] + 1) % TAGS
        tags[:, node] = torch.where(torch.rand(batch) < 0.9, following, tags[:, node])
    mask = torch.arange(MOST_NODES) < torch.randint(10, MOST_NODES + 1, (batch, 1))
    features = F.one_hot(tags, TAGS) + NOISE * torch.randn(batch, MOST_NODES, TAGS)
    return Trees(features, parents, mask, tags)


def main(argv: Sequence[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200, help="of training")
    steps = parser.parse_args(argv).steps

    torch.manual_seed(0)
    classifier, scorer, crf = nn.Linear(TAGS, TAGS), nn.Linear(TAGS, TAGS), TreeCRF(TAGS)
    optimizer = torch.optim.Adam(nn.ModuleList([classifier, scorer, crf]).parameters(), lr=0.05)
    for _ in range(steps):
        features, parents, mask, tags = random_trees(32)
        optimizer.zero_grad()
        F.cross_entropy(classifier(features[mask]), tags[mask]).backward()
        crf(scorer(features), tags, parents=parents, mask=mask).backward()
        optimizer.step()

    features, parents, mask, tags = random_trees(1000)
    guesses = {
        "each node alone": classifier(features).argmax(2),
        "with the tree CRF": crf.decode(scorer(features), parents=parents, mask=mask),
    }
    accuracies = {name: (x == tags)[mask].float().mean().item() for name, x in guesses.items()}
    for name, accuracy in accuracies.items():
        print(f"Accuracy {name}: {accuracy:.1%}")
    return accuracies


if __name__ == "__main__":
    main()
