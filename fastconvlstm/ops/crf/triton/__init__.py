"""The Triton back end. docs/gpu-crf.md describes its kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastconvlstm.ops.crf.problem import Gradients, Problem
from fastconvlstm.ops.crf.triton import trial
from fastconvlstm.ops.crf.triton.faults import MOST_INDICES, record_of
from fastconvlstm.ops.crf.triton.launches import Launches
from fastconvlstm.ops.crf.triton.launches import saved_size as saved_size
from fastconvlstm.ops.crf.triton.plans import choose_walkers, form_of
from fastconvlstm.ops.gpu.first_use import check_once
from fastconvlstm.ops.routes import Route, is_explaining, record

_MOST_SOURCES = MOST_INDICES.value


def _run(
    query: str, launch: Callable[..., None], problem: Problem, saved: Tensor | None, *others: Any
) -> bool:
    """A GPU finds a bad index after this has returned True, so a later call raises the error."""
    emissions = problem.emissions
    device, (batch, nodes, _) = emissions.device, emissions.shape
    if emissions.is_cuda and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            return _run(query, launch, problem, saved, *others)
    if batch * nodes > _MOST_SOURCES:
        raise ValueError(
            f"emissions: expected at most {_MOST_SOURCES} nodes in a batch on a GPU, "
            f"got {batch} samples of {nodes}"
        )
    faults = record_of(device)
    if message := faults.take():
        raise ValueError(
            f"{message}. That was in an earlier call on {device}, which gave NaN or -1"
        )

    form = form_of(problem)
    walkers = choose_walkers(form, nodes)
    if query != "backward":  # The forward pass's check covers both.
        absent = tuple([field is None for field in problem])
        check_once(
            ("tree_crf", query, form, walkers, absent),
            device,
            lambda: trial.compare(query, problem, form, walkers),
            trial.TOLERANCE,
        )
    if is_explaining():
        pass_name = "backward" if query == "backward" else "forward"
        record(Route("tree_crf", pass_name, "triton", str(walkers)))
    launch(Launches(problem, form, walkers, faults.tensor, saved, query == "decode"), *others)
    return faults.is_deferred or faults.take() is None


def forward(problem: Problem, values: Tensor, saved: Tensor | None, mean: bool) -> bool:
    return _run("forward", Launches.forward, problem, saved, values, mean)


def backward(
    problem: Problem, saved: Tensor, grad_values: Tensor, mean: bool, gradients: Gradients
) -> bool:
    if saved.data_ptr() % 8:  # It holds float64, and a hook on saved tensors may have moved it.
        saved = saved.clone()
    return _run("backward", Launches.backward, problem, saved, grad_values, mean, gradients)


def marginals(problem: Problem, result: Tensor, saved: Tensor | None) -> bool:
    return _run("marginals", Launches.marginals, problem, None, result)


def pair_marginals(problem: Problem, result: Tensor, saved: Tensor | None) -> bool:
    return _run("pair_marginals", Launches.pair_marginals, problem, None, result)


def decode(problem: Problem, result: Tensor) -> bool:
    return _run("decode", Launches.choose_labels, problem, None, None, result)


def sample(problem: Problem, noise: Tensor, result: Tensor) -> bool:
    return _run("sample", Launches.choose_labels, problem, None, noise, result)
