"""Has a back end fill a call's results or gradients, and explains a refusal.

Where the back end lacks a kernel or declines a call, the reference fills them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastconvlstm.ops.crf.checks import check_values
from fastconvlstm.ops.crf.problem import DeclinedError, Gradients, Problem
from fastconvlstm.ops.crf.route import load_backend
from fastconvlstm.ops.routes import Route, record, warn_slow
from fastconvlstm.ops.torch_internals import autograd_inside_op, no_autocast


def has_kernel(backend: str, kernel: str) -> bool:
    return hasattr(load_backend(backend), kernel)


def _dense(arguments: Sequence[Any]) -> list[Any]:
    """With each tensor's values in order in aligned memory, which nearly all already have."""
    return [
        each.clone(memory_format=torch.contiguous_format)
        if each is not None
        and isinstance(each, Tensor)
        and (not each.is_contiguous() or each.data_ptr() % each.itemsize)
        else each
        for each in arguments
    ]


def _give_up(kernel: str, cause: str) -> bool:
    pass_name = "backward" if kernel.endswith("backward") else "forward"
    record(Route("tree_crf", pass_name, "reference", "plain PyTorch", None, cause))
    warn_slow("tree_crf", f"{cause}, so plain PyTorch does the work")
    return False


def run_kernel(backend: str, kernel: str, problem: Problem, *arguments: Any) -> bool:
    """Returns False if the reference has to do the work."""
    function = getattr(load_backend(backend), kernel, None)
    if function is None:
        return _give_up(kernel, f"the {backend} back end has no {kernel} kernel")
    if problem.emissions.numel() == 0:
        return False
    if backend != "cpu":  # The C++ makes such copies itself.
        problem, arguments = Problem._make(_dense(problem)), tuple(_dense(arguments))
    try:
        if function(problem, *arguments):
            return True
    except DeclinedError as error:
        return _give_up(kernel, str(error))
    check_values(problem)
    raise RuntimeError("a tensor of indices changed while a kernel was reading it")


def fill(buffers: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for buffer, value in zip(buffers, values, strict=True):
        buffer.copy_(value.detach())


def fill_gradients(
    reference: Callable[[Problem], Tensor], problem: Problem, grad: Tensor, gradients: Gradients
) -> None:
    buffers = {name: each for name, each in gradients._asdict().items() if each is not None}
    with autograd_inside_op(), torch.enable_grad(), no_autocast():
        scores: dict[str, Any] = {
            name: getattr(problem, name).detach().requires_grad_() for name in buffers
        }
        result = reference(problem._replace(**scores))
        found = torch.autograd.grad(result, list(scores.values()), grad, materialize_grads=True)
    fill(list(buffers.values()), found)
