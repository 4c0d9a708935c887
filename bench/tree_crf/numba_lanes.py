"""numba kernels for one tree and many samples: (nodes, labels, samples), so that loops vectorise.

An edge is one BLAS product over the whole batch.
"""

from typing import Any

import numpy as np

from bench.tree_crf.numba_common import jit, order_by_depth

FEWEST_LABELS_FOR_BLAS = 4
EDGES_PER_LOG = 8  # A float64 holds the product of this many float32 scales.


class Lanes:
    def __init__(self, parents: np.ndarray, mask: np.ndarray, size: int) -> None:
        self.parents = parents[0]
        nodes, _, bounds = order_by_depth(parents[:1], mask[:1])
        self.roots, self.children = nodes[: bounds[1]], nodes[bounds[1] :]

    def expect(
        self, emissions: np.ndarray, weights: np.ndarray, start: np.ndarray, marginals: np.ndarray
    ) -> tuple[float, np.ndarray]:
        """Fills in `marginals`, and gives the summed log-partitions and the expected pairs."""
        beliefs, shift = _transpose(emissions, start, self.roots)
        np.exp(beliefs, out=beliefs)
        total, pairs = _expect(beliefs, weights, self.roots, self.children, self.parents, marginals)
        return total + shift, pairs

    def decode(
        self, emissions: np.ndarray, tables: np.ndarray, start: np.ndarray, labels: np.ndarray
    ) -> None:
        beliefs, _ = _transpose(emissions, start, self.roots)
        _decode(beliefs, tables, self.roots, self.children, self.parents, labels)


@jit
def _transpose(emissions: Any, start: Any, roots: Any) -> Any:
    """Puts the samples last, subtracts each node's maximum, and adds `start` at the roots."""
    batch, nodes, size = emissions.shape
    scores, shifts = np.empty((nodes, size, batch), np.float32), np.zeros(batch)
    tops = np.empty(batch, np.float32)
    for node in range(nodes):
        for sample in range(batch):
            for label in range(size):
                scores[node, label, sample] = emissions[sample, node, label]
        for sample in range(batch):
            tops[sample] = scores[node, 0, sample]
        # With one label at a time, LLVM stores under a mask, which is slow on AMD's processors.
        for label in range(1, size):
            for sample in range(batch):
                before, this = scores[node, label - 1, sample], scores[node, label, sample]
                tops[sample] = max(tops[sample], before, this)
        for label in range(size):
            for sample in range(batch):
                scores[node, label, sample] -= tops[sample]
        for sample in range(batch):
            shifts[sample] += tops[sample]
    for root in roots:
        for label in range(size):
            for sample in range(batch):
                scores[root, label, sample] += start[label]
    return scores, shifts.sum()


@jit
def _multiply(table: Any, values: Any, out: Any) -> None:
    size, batch = values.shape
    if size >= FEWEST_LABELS_FOR_BLAS:
        np.dot(table, values, out)
        return
    for row in range(size):
        for sample in range(batch):
            out[row, sample] = table[row, 0] * values[0, sample]
        for column in range(1, size):
            weight = table[row, column]
            for sample in range(batch):
                out[row, sample] += weight * values[column, sample]


@jit
def _normalize(beliefs: Any, sums: Any, scales: Any) -> None:
    size, batch = beliefs.shape
    for sample in range(batch):
        sums[sample] = beliefs[0, sample]
    for label in range(1, size):
        for sample in range(batch):
            sums[sample] += beliefs[label, sample]
    for sample in range(batch):
        scales[sample] *= sums[sample]
        sums[sample] = np.float32(1) / sums[sample]
    for label in range(size):
        for sample in range(batch):
            beliefs[label, sample] *= sums[sample]


@jit
def _expect(beliefs: Any, weights: Any, roots: Any, children: Any, parents: Any, out: Any) -> Any:
    nodes, size, batch = beliefs.shape
    messages, incoming = np.empty_like(beliefs), np.empty((size, batch), np.float32)
    flat_beliefs, flat_messages = beliefs.reshape(nodes, -1), messages.reshape(nodes, -1)
    sums, scales, log_partition = np.empty(batch, np.float32), np.ones(batch), 0.0
    for count, node in enumerate(children[::-1]):
        parent = parents[node]
        _multiply(weights[node % len(weights)], beliefs[node], messages[node])
        for index in range(size * batch):
            flat_beliefs[parent, index] *= flat_messages[node, index]
        _normalize(beliefs[parent], sums, scales)
        if count % EDGES_PER_LOG == 0:
            for sample in range(batch):
                log_partition += np.log(scales[sample])
                scales[sample] = 1
    for root in roots:
        _normalize(beliefs[root], sums, scales)
    for sample in range(batch):
        log_partition += np.log(scales[sample])

    # Going down, a node's marginals replace its beliefs, and the parent's marginals over the
    # message replace the message.
    pairs, product = np.zeros_like(weights), np.empty((size, size), np.float32)
    flat_incoming = incoming.reshape(-1)
    for node in children:
        parent, table = parents[node], node % len(weights)
        for index in range(size * batch):
            flat_messages[node, index] = flat_beliefs[parent, index] / flat_messages[node, index]
        np.dot(messages[node], beliefs[node].T, product)
        for above in range(size):
            for label in range(size):
                pairs[table, above, label] += product[above, label] * weights[table, above, label]
        _multiply(weights[table].T, messages[node], incoming)
        for index in range(size * batch):
            flat_beliefs[node, index] *= flat_incoming[index]
    for node in range(nodes):
        for sample in range(batch):
            for label in range(size):
                out[sample, node, label] = beliefs[node, label, sample]
    return log_partition, pairs


@jit
def _decode(beliefs: Any, tables: Any, roots: Any, children: Any, parents: Any, out: Any) -> None:
    nodes, size, batch = beliefs.shape
    best = np.empty(batch, np.float32)
    for node in children[::-1]:
        parent, table = parents[node], node % len(tables)
        for above in range(size):
            for sample in range(batch):
                best[sample] = -np.inf
            # Four labels at a time save loads and stores of `best`. The last may be repeated.
            for first in range(0, size, 4):
                second, third = min(first + 1, size - 1), min(first + 2, size - 1)
                fourth = min(first + 3, size - 1)
                to_first, to_second = tables[table, above, first], tables[table, above, second]
                to_third, to_fourth = tables[table, above, third], tables[table, above, fourth]
                for sample in range(batch):
                    best[sample] = max(
                        best[sample],
                        to_first + beliefs[node, first, sample],
                        to_second + beliefs[node, second, sample],
                        to_third + beliefs[node, third, sample],
                        to_fourth + beliefs[node, fourth, sample],
                    )
            for sample in range(batch):
                beliefs[parent, above, sample] += best[sample]

    labels = np.empty((nodes, batch), np.uint32)
    for root in roots:
        for sample in range(batch):
            labels[root, sample] = beliefs[root, :, sample].argmax()
    # Searching one row of the table again is quicker than keeping back-pointers.
    for node in children:
        parent, table = parents[node], node % len(tables)
        for sample in range(batch):
            top, top_label = np.float32(-np.inf), 0
            for label in range(size):
                score = tables[table, labels[parent, sample], label] + beliefs[node, label, sample]
                top_label = label if score > top else top_label
                top = max(top, score)
            labels[node, sample] = top_label
    for sample in range(batch):
        for node in range(nodes):
            out[sample, node] = labels[node, sample]
