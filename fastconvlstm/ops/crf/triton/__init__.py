"""Launches the Triton kernels. A call takes the same few launches whatever its tree."""

import torch
from torch import Tensor

from fastconvlstm.ops.crf import reference
from fastconvlstm.ops.crf.problem import Gradients, Problem
from fastconvlstm.ops.crf.triton import ascent, descent
from fastconvlstm.ops.crf.triton.common import ROOT

# A tile of (node, parent's label, child's label) gives each thread of 8 warps 8 values.
TILE, WARPS = 2048, 8
MOST_NODES = 256  # One a thread.
# The transitions' gradient is split until it has about this many programs, to fill a large card.
PROGRAMS = 512


def _part_sizes(problem: Problem) -> list[int]:
    """Of the parts of `_Runs`, in 8-byte words. The beliefs lead, to keep their alignment."""
    batch, nodes, size = problem.emissions.shape
    runs = batch if problem.labels is None else 2 * batch
    places = runs * nodes
    return [places * size, runs, places, places, places, places, 1]


def saved_size(problem: Problem, of_marginals: bool = False) -> int:
    if of_marginals:  # The reference finds their gradient from the scores alone.
        return 0
    return sum(_part_sizes(problem)) * (8 // problem.emissions.dtype.itemsize)


class _Runs:
    """The state of a problem's runs, and the launches that use it."""

    def __init__(self, problem: Problem, saved: Tensor | None = None) -> None:
        self.problem = problem
        if saved is None:
            saved = problem.emissions.new_empty(saved_size(problem))
        self.words, sizes = saved.view(torch.int64), _part_sizes(problem)
        beliefs, totals, *indices = self.words.split(sizes)
        self.beliefs, self.totals = beliefs.view(torch.float64), totals.view(torch.float64)
        self.links, self.waiting, self.queue, self.group_starts, self.fault = indices
        self.order = (self.links, self.queue, self.group_starts)
        self.runs, self.places = sizes[1:3]
        self.batch, self.nodes, self.size = problem.emissions.shape
        self.tables = problem.transitions.numel() // self.size**2

        labels = 1 << (self.size - 1).bit_length()
        self.parent_labels = min(max(TILE // labels, 1), labels)
        self.group = min(max(TILE // labels**2, 1), MOST_NODES)
        self.options = {"SIZE": self.size, "LABELS": labels, "num_warps": WARPS}
        self.options["maxnreg"] = 128  # Left to itself, ptxas spills to reach a lower count.

    def upward(self, sums: bool) -> None:
        emissions, transitions, start, parents, mask, num_labels, labels = self.problem
        own_trees = parents.dim() == 2
        self.words[len(self.beliefs) :].zero_()
        count = min(max(TILE // self.options["LABELS"], 1), MOST_NODES)
        ascent.prepare[(-(-self.places // count),)](
            *(emissions, start, parents, mask, num_labels, labels),
            *(self.beliefs, self.links, self.waiting, self.fault),
            *(self.batch, self.nodes, self.places),
            OWN_TREES=own_trees,
            START_PER_NODE=start is not None and start.dim() == 2,
            NODES=count,
            **self.options,
        )
        ascent.upward[(self.runs,)](
            *(transitions, parents, self.beliefs, self.links, self.waiting, self.queue),
            *(self.group_starts, self.totals, self.fault, self.batch, self.nodes, self.tables),
            SUMS=sums,
            OWN_TREES=own_trees,
            PARENT_LABELS=self.parent_labels,
            NODES=self.group,
            **self.options,
        )

    def downward(self, grad_values: Tensor | None, marginals: Tensor) -> None:
        descent.downward[(self.runs,)](
            *(self.problem.transitions, self.beliefs, *self.order, self.totals),
            *(grad_values, marginals, self.batch, self.nodes, self.tables),
            PARENT_LABELS=self.parent_labels,
            NODES=self.group,
            **self.options,
        )

    def sum_pairs(self, marginals: Tensor, gradient: Tensor) -> None:
        # A sample's own table has only its two runs for users.
        count = min(self.group, 2 if gradient.dim() == 4 else 64)
        tiles = -(-self.size // self.parent_labels)
        most_splits = -(-self.places // (self.tables * count))
        splits = min(max(PROGRAMS // (self.tables * tiles), 1), most_splits)
        sums = gradient if splits == 1 else gradient.new_empty(splits, *gradient.shape)
        descent.sum_pairs[(splits * self.tables, tiles)](
            *(self.problem.transitions, self.beliefs, self.links, marginals, sums),
            *(self.nodes, self.places, self.tables, splits),
            PARENT_LABELS=self.parent_labels,
            NODES=count,
            **self.options,
        )
        if splits > 1:
            torch.sum(sums, 0, out=gradient)

    def are_valid(self) -> bool:
        """A call's one wait for the device. A CUDA graph cannot wait: its bad samples are NaN."""
        if self.fault.is_meta or (self.fault.is_cuda and torch.cuda.is_current_stream_capturing()):
            return True
        return not self.fault.item()


def forward(problem: Problem, values: Tensor, saved: Tensor | None, mean: bool) -> bool:
    runs = _Runs(problem, saved)
    by_sample = values if values.dim() == 1 else values.new_empty(runs.batch)
    with torch.cuda.device_of(values):
        runs.upward(sums=True)
        ascent.finish[(-(-runs.batch // MOST_NODES),)](
            runs.totals, by_sample, runs.batch, problem.labels is not None, MOST_NODES
        )
        if values.dim() == 0:
            (torch.mean if mean else torch.sum)(by_sample, 0, out=values)
        return runs.are_valid()


def backward(
    problem: Problem, saved: Tensor, grad_values: Tensor, mean: bool, gradients: Gradients
) -> bool:
    runs = _Runs(problem, saved)
    if grad_values.dim() == 0:
        grad_values = grad_values.expand(runs.batch) / (runs.batch if mean else 1)
    marginals = of_emissions = gradients.emissions
    if problem.labels is not None:
        marginals = of_emissions.new_empty(2, *of_emissions.shape)
    with torch.cuda.device_of(saved):
        runs.downward(grad_values, marginals)
        if gradients.transitions is not None:
            runs.sum_pairs(marginals, gradients.transitions)
    if problem.labels is not None:
        torch.sum(marginals, 0, out=of_emissions)
    if gradients.start is not None:  # A start score counts like an emission of its root.
        roots = runs.links.view(-1, runs.batch, runs.nodes, 1)[0] == ROOT.value
        axes = (0, 1) if gradients.start.dim() == 1 else (0,)
        torch.sum(torch.where(roots, of_emissions, 0), axes, out=gradients.start)
    return True


def marginals(problem: Problem, result: Tensor, saved: Tensor | None) -> bool:
    runs = _Runs(problem)
    with torch.cuda.device_of(result):
        runs.upward(sums=True)
        runs.downward(None, result)
        return runs.are_valid()


def marginals_backward(
    problem: Problem, saved: Tensor, grad_marginals: Tensor, gradients: Gradients
) -> bool:
    found = reference.marginals_backward(problem, grad_marginals)
    for gradient, value in zip(gradients, found, strict=True):
        if gradient is not None and value is not None:
            gradient.copy_(value)
    return True


def decode(problem: Problem, result: Tensor) -> bool:
    runs = _Runs(problem)
    with torch.cuda.device_of(result):
        runs.upward(sums=False)
        descent.backtrack[(runs.runs,)](
            *(problem.transitions, runs.beliefs, *runs.order, runs.totals, result.fill_(-1)),
            *(runs.nodes, runs.tables),
            NODES=runs.group,
            **runs.options,
        )
        return runs.are_valid()
