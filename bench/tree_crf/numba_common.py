"""What both layouts of the numba peer share."""

from typing import Any

import numba
import numpy as np

# All of fastmath but the promise of no infinities, since -inf is a forbidden pair's score.
FASTMATH = {"nnan", "nsz", "arcp", "contract", "afn", "reassoc"}
jit: Any = numba.njit(cache=True, nogil=True, error_model="numpy", fastmath=FASTMATH)


@jit
def order_by_depth(parents: Any, mask: Any) -> Any:
    """Sorts the present nodes of all samples, (B, N), into rows by their depth.

    Returns each row's index among the B N nodes, its parent's row (its own for a root), and the
    first row of each level, followed by the number of rows.
    """
    batch, count = parents.shape
    depths, path = np.full((batch, count), -1), np.empty(count, np.int64)
    bounds = np.zeros(count + 1, np.int64)
    for sample in range(batch):
        for node in range(count):
            length, ancestor = 0, node
            while mask[sample, node] and ancestor >= 0 and depths[sample, ancestor] < 0:
                path[length] = ancestor
                length, ancestor = length + 1, parents[sample, ancestor]
            depth = depths[sample, ancestor] if ancestor >= 0 else -1
            for step in range(length - 1, -1, -1):
                depth += 1
                depths[sample, path[step]] = depth
                bounds[depth + 1] += 1
    bounds = np.cumsum(bounds[: depths.max() + 2])
    free, row_of = bounds.copy(), np.empty(count, np.int64)
    nodes, parent_rows = np.empty(bounds[-1], np.uint32), np.empty(bounds[-1], np.uint32)
    for sample in range(batch):
        for node in range(count):
            if mask[sample, node]:
                row_of[node] = free[depths[sample, node]]
                free[depths[sample, node]] += 1
        for node in range(count):
            if mask[sample, node]:
                parent = parents[sample, node]
                nodes[row_of[node]] = sample * count + node
                parent_rows[row_of[node]] = row_of[parent if parent >= 0 else node]
    return nodes, parent_rows, bounds


@jit
def subtract_labels(scores: Any, gradients: Any, parents: Any, mask: Any, labels: Any) -> float:
    """Turns expected counts into gradients, and gives the labels' score.

    Both `scores` and `gradients` are emissions (B, N, K), tables (1 or N, K, K) and start (K,).
    """
    emissions, tables, start = scores
    marginals, pairs, starts = gradients
    total = 0.0
    for sample in range(labels.shape[0]):
        for node in range(labels.shape[1]):
            if not mask[sample, node]:
                continue
            label, parent = labels[sample, node], parents[sample, node]
            if parent < 0:
                for other in range(len(starts)):
                    starts[other] += marginals[sample, node, other]
                total += start[label]
                starts[label] -= 1
            else:
                table, above = node if len(tables) > 1 else 0, labels[sample, parent]
                total += tables[table, above, label]
                pairs[table, above, label] -= 1
            total += emissions[sample, node, label]
            marginals[sample, node, label] -= 1
    return total
