"""The C++ kernels."""

from typing import Any

import torch
from torch import Tensor

from fastconvlstm.ops.extension import native
from fastconvlstm.ops.tree_crf.problem import Gradients, Problem

_kernels = native.tree_crf


def saved_size(problem: Problem) -> int:
    """Two planes of rows, padded along whichever of labels and samples the lanes hold."""
    batch, nodes, size = problem.emissions.shape
    lanes = _kernels.vector_bytes() // problem.emissions.dtype.itemsize
    per_node = batch * ((size + lanes - 1) // lanes)
    one_tree = problem.parents.dim() == 1 and problem.transitions.dim() < 4
    if one_tree and size <= _kernels.MOST_LABELS_FOR_SAMPLES_IN_LANES:
        least = min if type(per_node) is int else torch.sym_min
        per_node = least(per_node, (batch + lanes - 1) // lanes * size)
    return 2 * nodes * per_node * lanes + batch


def _export(tensor: Tensor | None) -> Any:
    """A DLPack capsule. Only an input can be misaligned or lazily negated, and so be copied."""
    if tensor is None:
        return None
    if tensor.data_ptr() % tensor.itemsize or tensor.is_neg():
        tensor = tensor.clone()
    return torch._C._to_dlpack(tensor)


def _run(kernel: Any, problem: Problem, *others: Any) -> bool:
    return kernel(tuple(map(_export, problem)), *others, torch.get_num_threads())


def forward(problem: Problem, values: Tensor, saved: Tensor | None) -> bool:
    return _run(_kernels.forward, problem, _export(values), _export(saved))


def backward(problem: Problem, saved: Tensor, grad_values: Tensor, gradients: Gradients) -> bool:
    outputs = tuple(map(_export, gradients))
    return _run(_kernels.backward, problem, _export(saved), _export(grad_values), outputs)


def marginals(problem: Problem, result: Tensor) -> bool:
    return _run(_kernels.marginals, problem, _export(result))


def decode(problem: Problem, result: Tensor) -> bool:
    return _run(_kernels.decode, problem, _export(result))
