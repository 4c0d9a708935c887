"""The C++ kernels."""

import torch
from torch import Tensor

from fastconvlstm.ops.crf.problem import Gradients, Problem
from fastconvlstm.ops.extension import native

_kernels = native.tree_crf


def saved_size(problem: Problem, of_marginals: bool) -> int:
    """Planes of rows, padded along whichever of labels and samples the lanes hold, a value per
    sample and two notes."""
    batch, nodes, size = problem.emissions.shape
    lanes = _kernels.vector_bytes() // problem.emissions.dtype.itemsize
    per_node = batch * ((size + lanes - 1) // lanes)
    most_labels = _kernels.MOST_LABELS_FOR_SAMPLES_IN_LANES[problem.transitions.dim() - 2]
    if (
        problem.parents.dim() == 1
        and problem.emissions.dtype == torch.float32
        and size <= most_labels
    ):
        least = min if type(per_node) is int else torch.sym_min
        per_node = least(per_node, (batch + lanes - 1) // lanes * size)
    planes = _kernels.MARGINAL_PLANES if of_marginals else _kernels.VALUE_PLANES
    return planes * nodes * per_node * lanes + batch + 2


def accepts(problem: Problem) -> bool:
    """Whether the kernels can take the tensors as they are: then no check of them would fail."""
    try:
        return _kernels.accepts(problem)
    except (BufferError, RuntimeError, ValueError):  # Not a tensor that DLPack can describe.
        return False


def forward(problem: Problem, values: Tensor, saved: Tensor | None, mean: bool) -> bool:
    return _kernels.forward(problem, values, saved, mean, torch.get_num_threads())


def backward(
    problem: Problem, saved: Tensor, grad_values: Tensor, mean: bool, gradients: Gradients
) -> bool:
    return _kernels.backward(problem, saved, grad_values, mean, gradients)


def marginals(problem: Problem, result: Tensor, saved: Tensor | None) -> bool:
    return _kernels.marginals(problem, result, saved, torch.get_num_threads())


def marginals_backward(
    problem: Problem, saved: Tensor, grad_marginals: Tensor, gradients: Gradients
) -> bool:
    return _kernels.marginals_backward(problem, saved, grad_marginals, gradients)


def decode(problem: Problem, result: Tensor) -> bool:
    return _kernels.decode(problem, result, torch.get_num_threads())
