"""The oracle: every labelling of every sample, scored one by one."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from tests.ops.crf.cases import SCORES, TOP_K, sampling_noise, with_gradients, without_labels


class Enumerated(NamedTuple):
    """One sample."""

    labellings: Tensor  # (count, nodes): all that are not forbidden, with -1 at absent nodes.
    scores: Tensor  # (count,)
    parents: dict  # Of each present node: its parent if that is present, or else None.


def _parents(problem, sample):
    batch, nodes, _ = problem["emissions"].shape
    mask = problem.get("mask")
    present = [node for node in range(nodes) if mask is None or mask[sample, node]]
    if problem["parents"] is None:
        return dict(zip(present, [None, *present], strict=False))
    given = problem["parents"].expand(batch, nodes)[sample].tolist()
    return {node: given[node] if given[node] in present else None for node in present}


def enumerate_sample(problem, sample):
    emissions, transitions, start, end = (problem.get(name) for name in SCORES)
    batch, nodes, size = emissions.shape
    parents = _parents(problem, sample)
    counts = [size] * nodes if problem.get("num_labels") is None else problem["num_labels"].tolist()
    choices = [range(counts[node]) if node in parents else [-1] for node in range(nodes)]
    labellings = torch.tensor(list(itertools.product(*choices)))

    def table(node):
        if problem.get("edge_types") is None:
            return transitions.expand(batch, nodes, size, size)[sample, node]
        return transitions[problem["edge_types"].expand(batch, nodes)[sample, node]]

    def term(scores, constraint, *index):
        allowed = problem.get(constraint)
        return scores[index] if allowed is None else scores[index].where(allowed[index], -math.inf)

    # Empty sums keep every score in the graph.
    unused = sum(x[:0].sum() for x in (emissions, transitions, start, end) if x is not None)
    scores = unused.expand(len(labellings))
    for node, parent in parents.items():
        label = labellings[:, node]
        scores = scores + emissions[sample, node, label]
        if parent is not None:
            scores = scores + term(table(node), "allowed", labellings[:, parent], label)
        elif start is not None:
            scores = scores + term(start.expand(nodes, size)[node], "allowed_start", label)
        if end is not None and node == max(parents):
            scores = scores + term(end, "allowed_end", label)
    feasible = scores > -math.inf
    return Enumerated(labellings[feasible], scores[feasible], parents)


def _each_sample(problem):
    return [enumerate_sample(problem, sample) for sample in range(len(problem["emissions"]))]


def _loss(found, given):
    labellings, scores, _ = found
    if given.dtype == torch.bool:
        matches = given[torch.arange(len(given)), labellings]
    else:
        matches = (labellings == given) | (given == -100)
    gold = scores[(matches | (labellings == -1)).all(1)]
    return scores.logsumexp(0) - gold.logsumexp(0) if len(gold) else gold.sum() + math.inf


def _one_hot(labellings, size):
    return (labellings[..., None] == torch.arange(size)).double()


def _marginals(found, size):
    return torch.einsum("l,lnk->nk", found.scores.softmax(0), _one_hot(found.labellings, size))


def _pair_marginals(found, size):
    above = torch.full_like(found.labellings, -1)
    for node, parent in found.parents.items():
        if parent is not None:
            above[:, node] = found.labellings[:, parent]
    pairs = _one_hot(above, size), _one_hot(found.labellings, size)
    return torch.einsum("l,lnj,lnk->njk", found.scores.softmax(0), *pairs)


def _entropy(found):
    return -(found.scores.softmax(0) * found.scores.log_softmax(0)).sum()


def _top_k(found):
    scores, best = found.scores.topk(min(TOP_K, len(found.scores)))
    missing = (0, TOP_K - len(best))
    pad = torch.nn.functional.pad
    return pad(scores, missing, value=-math.inf), pad(
        found.labellings[best], (0, 0, *missing), value=-1
    )


def _draw(found, noise):
    """Each node inverts the distribution of its label among the labellings that still fit."""
    labellings, scores, parents = found
    labels = torch.full(noise.shape, -1)
    waiting = dict(parents) if len(scores) else {}
    while waiting:
        node = next(node for node, parent in waiting.items() if parent not in waiting)
        own = labellings[:, node]
        cumulative = scores.softmax(0) @ _one_hot(own, int(own.max()) + 1).cumsum(1)
        labels[node] = (cumulative > noise[node]).nonzero()[0, 0]
        labellings, scores = labellings[own == labels[node]], scores[own == labels[node]]
        del waiting[node]
    return labels


def enumerated_results(problem):
    """What all_results must give for all queries."""
    unlabelled, size = without_labels(problem), problem["emissions"].shape[2]

    def differentiated(name, function):
        def of_batch(**given):
            return torch.stack([function(*each) for each in enumerate(_each_sample(given))])

        return with_gradients(name, of_batch, unlabelled)

    samples = _each_sample(unlabelled)
    scores, labels = map(torch.stack, zip(*map(_top_k, samples), strict=True))
    draws = [
        torch.stack([_draw(found, noise) for noise in noises])
        for found, noises in zip(samples, sampling_noise(problem), strict=True)
    ]
    return {
        **differentiated("loss", lambda at, found: _loss(found, problem["labels"][at])),
        **differentiated("log-partition", lambda _, found: found.scores.logsumexp(0)),
        **differentiated("marginals", lambda _, found: _marginals(found, size)),
        **differentiated("pair marginals", lambda _, found: _pair_marginals(found, size)),
        **differentiated("entropy", lambda _, found: _entropy(found)),
        "decoded": labels[:, 0],
        "top-k scores": scores,
        "top-k rescored": scores,
        "top-k repeats": torch.zeros_like(scores).long(),
        "top-k blanks": (labels == -1).long(),
        "samples": torch.stack(draws),
    }
