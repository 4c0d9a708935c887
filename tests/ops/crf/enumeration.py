"""The oracle: every labelling of every sample, scored one by one."""

import itertools
import math

import torch

from tests.ops.crf.cases import with_gradients, without_labels


def _scored(sample, emissions, transitions, parents, start, mask, num_labels):
    """All labellings of one sample that are not forbidden (-1 where absent), and their scores."""
    batch, nodes, size = emissions.shape
    present = [True] * nodes if mask is None else mask[sample].tolist()
    counts = [size] * nodes if num_labels is None else num_labels.tolist()
    choices = [range(counts[node]) if present[node] else [-1] for node in range(nodes)]
    labellings = torch.tensor(list(itertools.product(*choices)))
    tables = transitions.expand(batch, nodes, size, size)[sample]
    # Empty sums keep every score in the graph.
    unused = sum(part[:0].sum() for part in (emissions, transitions, start) if part is not None)
    scores = unused.expand(len(labellings))
    for node, parent in enumerate(parents.expand(batch, nodes)[sample].tolist()):
        if present[node]:
            label = labellings[:, node]
            scores = scores + emissions[sample, node, label]
            if parent >= 0 and present[parent]:
                scores = scores + tables[node, labellings[:, parent], label]
            elif start is not None:
                scores = scores + start.expand(nodes, size)[node, label]
    allowed = scores > -math.inf
    return labellings[allowed], scores[allowed]


def _each_sample(problem):
    return [_scored(sample, **problem) for sample in range(len(problem["emissions"]))]


def _log_partitions(**problem):
    return torch.stack([scores.logsumexp(0) for _, scores in _each_sample(problem)])


def _losses(labels, **problem):
    found = []
    for given, (labellings, scores) in zip(labels, _each_sample(problem), strict=True):
        gold = scores[((labellings == given) | (given == -100) | (labellings == -1)).all(1)]
        found.append(
            scores.logsumexp(0) - gold.logsumexp(0) if len(gold) else gold.sum() + math.inf
        )
    return torch.stack(found)


def _marginals(**problem):
    label = torch.arange(problem["emissions"].shape[2])
    return torch.stack(
        [
            torch.einsum("l,lnk->nk", scores.softmax(0), (labellings[..., None] == label).double())
            for labellings, scores in _each_sample(problem)
        ]
    )


def enumerated_results(problem):
    """What all_results must give."""
    unlabelled = without_labels(problem)
    decoded = torch.full(problem["labels"].shape, -1)
    for sample, (labellings, scores) in enumerate(_each_sample(unlabelled)):
        if len(scores):
            decoded[sample] = labellings[scores.argmax()]
    return {
        **with_gradients("loss", _losses, problem),
        **with_gradients("log-partition", _log_partitions, unlabelled),
        **with_gradients("marginals", _marginals, unlabelled),
        "decoded": decoded,
    }
