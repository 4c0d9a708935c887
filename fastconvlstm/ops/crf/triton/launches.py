"""The launches of each query. They do not depend on the tree, which the host never reads."""

import torch
from torch import Tensor

from fastconvlstm.ops.crf.problem import Gradients, Problem
from fastconvlstm.ops.crf.triton.backtrack import backtrack
from fastconvlstm.ops.crf.triton.by_level import COUNTER_STRIDE, pass_by_level
from fastconvlstm.ops.crf.triton.by_warp import downward_by_warp, upward_by_warp
from fastconvlstm.ops.crf.triton.centre import centre
from fastconvlstm.ops.crf.triton.gradients import add_parts, sum_nodes, sum_pairs
from fastconvlstm.ops.crf.triton.plans import Form, Walkers, plan_kernels
from fastconvlstm.ops.crf.triton.prepare import prepare
from fastconvlstm.ops.crf.triton.state import count_words
from fastconvlstm.ops.crf.triton.totals import find_totals
from fastconvlstm.ops.gpu.launch import count_blocks, current_card

# A multiprocessor's registers hold about this many warps of the larger kernels.
_RESIDENT_WARPS = 12


def _count_runs(problem: Problem) -> int:
    batch = problem.emissions.shape[0]
    return batch if problem.labels is None and problem.label_sets is None else 2 * batch


def saved_size(problem: Problem, query: str = "forward") -> int:
    batch, nodes, size = problem.emissions.shape
    tables, itemsize = problem.transitions.numel() // size**2, problem.emissions.dtype.itemsize
    return count_words(batch, nodes, size, _count_runs(problem), tables, itemsize) * (8 // itemsize)


def _stride(by_row: Tensor | None) -> int:
    """From one row to the next of a tensor that may be a single row for all."""
    return by_row.shape[1] if by_row is not None and by_row.ndim == 2 else 0


class Launches:
    """A problem's queries, on the current device. Any fault goes to `record`."""

    def __init__(
        self,
        problem: Problem,
        form: Form,
        walkers: Walkers,
        record: Tensor,
        saved: Tensor | None = None,
        max_product: bool = False,
    ) -> None:
        self.problem, self.walkers, self.record = problem, walkers, record
        self.plans = plan_kernels(form, max_product)
        self.batch, self.nodes, self.size = problem.emissions.shape
        self.runs, transitions = _count_runs(problem), problem.transitions
        self.tables = transitions.numel() // self.size**2
        trees = self.batch if form.parent_axes == 2 else 1
        if problem.allowed is not None:
            transitions = torch.where(problem.allowed, transitions, -torch.inf)
        if saved is None:
            saved = problem.emissions.new_empty(saved_size(problem))
        # The first pointers and integers of every kernel, which `open_state` takes.
        self.state = saved, transitions
        self.sizes = self.batch, self.nodes, self.runs, trees, self.tables

    def forward(self, values: Tensor, mean: bool) -> None:
        self._go_up(values, self._divisor(values, mean))

    def backward(self, grad_values: Tensor, mean: bool, gradients: Gradients) -> None:
        emissions, transitions, start, end = gradients
        divisor, per_node = self._divisor(grad_values, mean), _stride(start) > 0
        marginals = emissions.new_empty(self.runs * self.nodes * self.size)
        self._go_down(marginals)

        rows = self.batch * count_blocks(self.nodes, self.plans.nodes.rows)
        start_rows = self.batch if per_node else rows
        of_start = None if start is None else start.new_empty(start_rows * start.numel())
        of_end = None if end is None else end.new_empty(rows * self.size)
        self._sum_nodes(marginals, grad_values, divisor, emissions, of_start, of_end)
        of_tables = None
        if transitions is not None:
            of_tables = self._sum_pairs(marginals, grad_values, divisor, transitions)
        parts = None if of_tables is transitions else of_tables, of_start, of_end
        self._add_parts(parts, gradients[1:])

    def marginals(self, result: Tensor) -> None:
        self._go_up()
        self._go_down(result)
        self._sum_nodes(result, None, 0, result)

    def pair_marginals(self, result: Tensor) -> None:
        marginals = torch.empty_like(self.problem.emissions)
        self.marginals(marginals)
        self._sum_pairs(marginals, None, 0, result)

    def choose_labels(self, noise: Tensor | None, result: Tensor) -> None:
        """The best labelling, or with `noise` random ones."""
        self._go_up()
        draws = 1 if noise is None else noise.shape[1]
        plan = self.plans.backtrack if self.walkers.by_level else self.plans.backtrack_by_warp
        backtrack.launch(
            self.batch * draws, (*self.state, noise, result), (*self.sizes, draws), plan
        )

    def _divisor(self, values: Tensor, mean: bool) -> int:
        """Of the samples' sum, or 0 if they are not summed."""
        return 0 if values.ndim else self.batch if mean else 1

    def _go_up(self, values: Tensor | None = None, divisor: int = 0) -> None:
        problem, plan = self.problem, self.plans.prepare
        prepare.launch(
            self.batch + count_blocks(self.tables * self.size, plan.rows),
            (
                *(*self.state, problem.emissions, problem.start, problem.end, problem.parents),
                *(problem.mask, problem.num_labels, problem.edge_types, problem.allowed_start),
                *(problem.allowed_end, problem.labels, problem.label_sets),
            ),
            (
                *(*self.sizes, _stride(problem.start), _stride(problem.edge_types)),
                self.walkers.least_level_width,
            ),
            plan,
        )
        centre.launch(self.batch, self.state, self.sizes, self.plans.centre)
        if self.walkers.by_warp:
            upward_by_warp.launch(self.runs, self.state, self.sizes, self.plans.by_warp)
        if self.walkers.by_level:
            self._pass_by_level(None)
        tensors = *self.state, values, self.record
        find_totals.launch(self.batch, tensors, (*self.sizes, divisor), self.plans.totals)

    def _go_down(self, marginals: Tensor) -> None:
        if self.walkers.by_warp:
            tensors = *self.state, marginals
            downward_by_warp.launch(self.runs, tensors, self.sizes, self.plans.by_warp)
        if self.walkers.by_level:
            self._pass_by_level(marginals)

    def _pass_by_level(self, marginals: Tensor | None) -> None:
        plan = self.plans.by_level
        tiles = count_blocks(self.runs, plan.rows)
        tasks = self.nodes * tiles * count_blocks(self.size, plan.labels)
        counters = self.state[0].new_zeros((1 + tiles) * COUNTER_STRIDE.value, dtype=torch.int64)
        programs = min(tasks, current_card().multiprocessors * _RESIDENT_WARPS // plan.warps)
        pass_by_level.launch(programs, (*self.state, marginals, counters), self.sizes, plan)

    def _sum_nodes(
        self,
        marginals: Tensor,
        grad_values: Tensor | None,
        divisor: int,
        of_emissions: Tensor,
        of_start: Tensor | None = None,
        of_end: Tensor | None = None,
    ) -> None:
        problem, plan = self.problem, self.plans.nodes
        sum_nodes.launch(
            self.batch * count_blocks(self.nodes, plan.rows),
            (
                *(*self.state, marginals, grad_values, problem.labels, problem.allowed_start),
                *(problem.allowed_end, of_emissions, of_start, of_end),
            ),
            (*self.sizes, divisor, _stride(problem.start)),
            plan,
        )

    def _sum_pairs(
        self, marginals: Tensor, grad_values: Tensor | None, divisor: int, result: Tensor
    ) -> Tensor:
        """Returns `result`, or if its sums are split to fill the card, the parts to add up."""
        problem, by_source = self.problem, result.ndim == 4
        plan = self.plans.pairs_by_source if by_source else self.plans.pairs_by_table
        slots = result.numel() // self.size**2
        stride = slots if by_source or problem.edge_types is None else 1
        programs = slots * count_blocks(self.size, plan.labels) ** 2
        resident = current_card().multiprocessors * _RESIDENT_WARPS // plan.warps
        most_splits = count_blocks(self.runs * self.nodes, stride * plan.rows)
        splits = min(max(resident // programs, 1), most_splits)
        sums = result if splits == 1 else result.new_empty(splits * result.numel())
        sum_pairs.launch(
            splits * programs,
            (*self.state, marginals, grad_values, problem.labels, problem.allowed, sums),
            (*self.sizes, divisor, slots, stride, splits),
            plan,
        )
        return sums

    def _add_parts(
        self, parts: tuple[Tensor | None, ...], results: tuple[Tensor | None, ...]
    ) -> None:
        """Adds up the parts of three gradients in one launch."""
        sizes: list[int] = []
        for part, result in zip(parts, results, strict=True):
            sizes += (0, 0) if part is None or result is None else (part.numel(), result.numel())
        if programs := count_blocks(max(sizes[1::2]), self.plans.parts.labels):
            add_parts.launch(programs, (*parts, *results), sizes, self.plans.parts)
