"""The C++ kernels."""

from typing import Any

import torch
from torch import Tensor

from fastconvlstm.ops.extension import native
from fastconvlstm.ops.tree_crf.problem import Gradients, Problem

_kernels = native.tree_crf


def saved_size(problem: Problem) -> int:
    """Two planes of rows, padded along whichever of labels and samples the lanes hold, a value
    per sample and a flag."""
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
    return 2 * nodes * per_node * lanes + batch + 1


def _export(tensor: Tensor | None) -> Any:
    return None if tensor is None else torch._C._to_dlpack(tensor)


def _run(kernel: Any, problem: Problem, *others: Any) -> bool:
    return kernel(tuple(map(_export, problem)), *others, torch.get_num_threads())


def forward(problem: Problem, values: Tensor, saved: Tensor | None) -> bool:
    return _run(_kernels.forward, problem, _export(values), _export(saved))


def backward(problem: Problem, saved: Tensor, grad_values: Tensor, gradients: Gradients) -> bool:
    outputs = tuple(map(_export, gradients))
    return _run(_kernels.backward, problem, _export(saved), _export(grad_values), outputs)


def marginals(problem: Problem, result: Tensor) -> bool:
    return _run(_kernels.marginals, problem, _export(result))


def marginals_backward(problem: Problem, grad_marginals: Tensor, gradients: Gradients) -> bool:
    outputs = tuple(map(_export, gradients))
    return _run(_kernels.marginals_backward, problem, _export(grad_marginals), outputs)


def decode(problem: Problem, result: Tensor) -> bool:
    return _run(_kernels.decode, problem, _export(result))
