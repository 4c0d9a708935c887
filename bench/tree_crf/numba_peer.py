"""The CRF in numba: scaled forward-backward with gradients by hand, behind an autograd function.

As with the level-by-level version, a fixed tree is sorted before the clock starts, and nothing
checks the input or guards against underflow. Threads share the samples.
"""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import scipy.linalg  # noqa: F401  Loads the BLAS that numba calls, so that it can be limited.
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

from bench.registry import LeftOutError
from bench.tree_crf.case import FEWEST_LANES, Tensors
from bench.tree_crf.numba_common import subtract_labels
from bench.tree_crf.numba_lanes import Lanes
from bench.tree_crf.numba_rows import Rows

SCORES_PER_THREAD = 100_000  # With fewer emissions, waking a thread costs more than it saves.

ThreadpoolController().select(prefix="libscipy_openblas").limit(limits=1)
_pool = functools.cache(ThreadPoolExecutor)


class Numba:
    def __init__(self, tensors: Tensors) -> None:
        self.tensors = tensors
        self.emissions, tables, self.start = (score.detach().numpy() for score in tensors.scores)
        batch, nodes, size = self.emissions.shape
        self.tables, self.labels = tables.reshape(-1, size, size), tensors.labels.numpy()
        self.parents = tensors.parents.expand(batch, nodes).contiguous().numpy()
        self.mask = np.ones((batch, nodes), bool) if tensors.mask is None else tensors.mask.numpy()
        has_one_tree, has_one_table = tensors.parents.dim() == 1, tables.ndim == 2
        if not (has_one_table or (has_one_tree and tables.ndim == 3)):
            raise LeftOutError("its samples must share their tables")
        suits_rows = has_one_table and (batch < FEWEST_LANES or not has_one_tree)
        layout = Rows if suits_rows else Lanes
        worthwhile = min(batch // FEWEST_LANES, self.emissions.size // SCORES_PER_THREAD)
        share = -(-batch // max(min(torch.get_num_threads(), worthwhile), 1))
        parts = [slice(first, first + share) for first in range(0, batch, share)]
        self.parts = [(part, layout(self.parents[part], self.mask[part], size)) for part in parts]

    def _in_threads(self, run: Callable[[slice, Any], Any]) -> list[Any]:
        first, *others = self.parts
        futures = [_pool(len(others)).submit(run, *part) for part in others]
        return [run(*first), *(future.result() for future in futures)]

    def summed_loss_and_gradients(self) -> list[Any]:
        weights = np.exp(self.tables)
        marginals = (np.empty_like if self.tensors.mask is None else np.zeros_like)(self.emissions)

        def run(part: slice, layout: Any) -> tuple[float, np.ndarray, np.ndarray]:
            emissions, starts = self.emissions[part], np.zeros_like(self.start)
            total, pairs = layout.expect(emissions, weights, self.start, marginals[part])
            scores, counts = (emissions, self.tables, self.start), (marginals[part], pairs, starts)
            trees = (self.parents[part], self.mask[part], self.labels[part])
            return total - subtract_labels(scores, counts, *trees), pairs, starts

        by_result = zip(*self._in_threads(run), strict=True)
        loss, pairs, starts = (sum(others, first) for first, *others in by_result)
        return [loss, marginals, pairs.reshape(self.tensors.transitions.shape), starts]

    def loss(self) -> Tensor:
        return _Loss.apply(self, *self.tensors.scores)

    def decode(self) -> Tensor:
        labels = np.full(self.labels.shape, -1)
        self._in_threads(
            lambda part, layout: layout.decode(
                self.emissions[part], self.tables, self.start, labels[part]
            )
        )
        return torch.from_numpy(labels)


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, crf: Numba, *scores: Tensor) -> Tensor:
        loss, *context.gradients = crf.summed_loss_and_gradients()
        return torch.tensor(loss / len(crf.labels))

    @staticmethod
    def backward(context: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        scale = float(incoming) / len(context.gradients[0])
        return None, *(torch.from_numpy(each).mul_(scale) for each in context.gradients)
