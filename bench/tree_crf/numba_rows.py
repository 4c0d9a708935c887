"""numba kernels for a tree per sample, or for few samples: a row of labels for each node.

The batch is one forest, sorted by depth, with one shared table. A wide level is one BLAS product.
The kernels are compiled for the number of labels, so that the loops over them are unrolled.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from bench.tree_crf.numba_common import jit, order_by_depth

WIDE_LEVEL = 8  # The fewest rows that pay for a call of BLAS.
# Scores are rescaled only once they have drifted this far, which saves most divisions and logs.
LARGEST_SUM, LARGEST_SCORE = 1e6, 64.0


class Rows:
    def __init__(self, parents: np.ndarray, mask: np.ndarray, size: int) -> None:
        self.nodes, self.parents, self.bounds = order_by_depth(parents, mask)
        self.gather, self.expect_rows, self.decode_rows = _kernels(size)

    def expect(
        self, emissions: np.ndarray, weights: np.ndarray, start: np.ndarray, marginals: np.ndarray
    ) -> tuple[float, np.ndarray]:
        """Fills in `marginals`, and gives the summed log-partitions and the expected pairs."""
        rows, shift = self.gather(emissions, start, self.nodes, self.bounds[1])
        np.exp(rows, out=rows)
        total, pairs = self.expect_rows(
            rows, weights[0], self.nodes, self.parents, self.bounds, marginals
        )
        return total + shift, pairs[None]

    def decode(
        self, emissions: np.ndarray, tables: np.ndarray, start: np.ndarray, labels: np.ndarray
    ) -> None:
        rows, _ = self.gather(emissions, start, self.nodes, self.bounds[1])
        self.decode_rows(rows, tables[0], self.nodes, self.parents, labels)


@functools.cache
def _kernels(size: int) -> tuple[Callable[..., Any], ...]:
    @jit
    def gather(emissions: Any, start: Any, nodes: Any, roots: int) -> Any:
        """Sorts the rows, adds `start` at the roots, and subtracts each row's maximum."""
        by_node = emissions.reshape(-1, size)
        rows, shift = np.empty((len(nodes), size), np.float32), 0.0
        for row in range(len(nodes)):
            node, top = nodes[row], np.float32(-np.inf)
            for label in range(size):
                top = max(top, by_node[node, label])
            for label in range(size):
                rows[row, label] = by_node[node, label] - top
            shift += float(top)
        for row in range(roots):
            for label in range(size):
                rows[row, label] += start[label]
        return rows, shift

    @jit
    def expect(beliefs: Any, weights: Any, nodes: Any, parents: Any, bounds: Any, out: Any) -> Any:
        messages, log_partition = np.empty_like(beliefs), 0.0
        for level in range(len(bounds) - 2, 0, -1):
            first, last = bounds[level], bounds[level + 1]
            if last - first >= WIDE_LEVEL:
                np.dot(beliefs[first:last], weights.T, messages[first:last])
            for row in range(first, last):
                if last - first < WIDE_LEVEL:
                    for above in range(size):
                        total = np.float32(0)
                        for label in range(size):
                            total += weights[above, label] * beliefs[row, label]
                        messages[row, above] = total
                parent, total = parents[row], np.float32(0)
                for above in range(size):
                    beliefs[parent, above] *= messages[row, above]
                    total += beliefs[parent, above]
                if not 1 / LARGEST_SUM < total < LARGEST_SUM:
                    log_partition += math.log(total)
                    for above in range(size):
                        beliefs[parent, above] /= total

        marginals, incoming, roots = out.reshape(-1, size), np.empty_like(beliefs), bounds[1]
        for row in range(roots):
            total = beliefs[row].sum()
            log_partition += math.log(total)
            for label in range(size):
                marginals[nodes[row], label] = beliefs[row, label] / total
        ratios = messages  # The parent's marginal over the message, which it replaces.
        for level in range(1, len(bounds) - 1):
            first, last = bounds[level], bounds[level + 1]
            for row in range(first, last):
                parent = nodes[parents[row]]
                for above in range(size):
                    ratios[row, above] = marginals[parent, above] / messages[row, above]
            if last - first >= WIDE_LEVEL:
                np.dot(ratios[first:last], weights, incoming[first:last])
            for row in range(first, last):
                node = nodes[row]
                for label in range(size):
                    total = np.float32(0)
                    if last - first < WIDE_LEVEL:
                        for above in range(size):
                            total += ratios[row, above] * weights[above, label]
                    else:
                        total = incoming[row, label]
                    marginals[node, label] = beliefs[row, label] * total
        return log_partition, weights * np.dot(ratios[roots:].T, beliefs[roots:])

    @jit
    def decode(beliefs: Any, table: Any, nodes: Any, parents: Any, out: Any) -> None:
        for row in range(len(nodes) - 1, -1, -1):
            parent, top = parents[row], np.float32(-np.inf)
            if parent == row:
                break
            for above in range(size):
                best = table[above, 0] + beliefs[row, 0]
                for label in range(1, size):
                    best = max(best, table[above, label] + beliefs[row, label])
                beliefs[parent, above] += best
                top = max(top, beliefs[parent, above])
            if abs(top) > LARGEST_SCORE:
                for above in range(size):
                    beliefs[parent, above] -= top

        # Searching one row of the table again is quicker than keeping back-pointers.
        labels = out.reshape(-1)
        with_roots = np.concatenate((table, np.zeros((1, size), np.float32)))
        for row in range(len(nodes)):
            above = size if parents[row] == row else labels[nodes[parents[row]]]
            best, best_label = np.float32(-np.inf), 0
            for label in range(size):
                score = with_roots[above, label] + beliefs[row, label]
                best_label = label if score > best else best_label
                best = max(best, score)
            labels[nodes[row]] = best_label

    return gather, expect, decode
