"""A small problem like the caller's, on which the kernels are checked when they are first used."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastconvlstm.ops.crf import reference
from fastconvlstm.ops.crf.problem import UNKNOWN_LABEL, Gradients, Problem
from fastconvlstm.ops.crf.triton.faults import record_of
from fastconvlstm.ops.crf.triton.launches import Launches
from fastconvlstm.ops.crf.triton.plans import LEAST_LEVEL_WIDTH, Form, Walkers

TOLERANCE = 1e-4
_BATCH, _TYPES, _DRAWS = 2, 3, 2


def make_like(problem: Problem, is_wide: bool) -> Problem:
    """Has the same fields, labels and dtype, on the CPU. Its second sample has distant scores."""
    generator, size = torch.Generator().manual_seed(0), problem.emissions.shape[2]
    nodes = 2 * LEAST_LEVEL_WIDTH if is_wide else 5
    node, own = torch.arange(nodes, device="cpu"), torch.eye(size, dtype=torch.bool, device="cpu")

    def scores(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=problem.emissions.dtype, device="cpu")

    def cut(full: Any, like: Tensor | None) -> Any:
        return None if like is None else full[(0,) * (full.dim() - like.dim())].contiguous()

    emissions, labels = (
        scores(_BATCH, nodes, size),
        torch.full((_BATCH, nodes), size - 1, device="cpu"),
    )
    emissions[0] *= 4  # With few likely labels, rounding will not change a draw.
    emissions[1] *= 40
    labels[1, 1] = UNKNOWN_LABEL
    mask = (node != 2).repeat(_BATCH, 1)
    if problem.edge_types is not None:
        tables = scores(_TYPES, size, size)
    else:
        tables = scores(*(_BATCH, nodes, size, size)[-problem.transitions.dim() :])
    tables[..., 0, 1:] -= 60
    fields = Problem(
        *(emissions, tables, scores(nodes, size), scores(size)),
        parents=(node.sign() - 1 if is_wide else (node - 1) // 2).expand(_BATCH, nodes),
        mask=mask,
        num_labels=torch.full_like(node, size),
        edge_types=(node % _TYPES).expand(_BATCH, nodes),
        allowed=~own.roll(1, 1) | own,
        allowed_start=own.any(0),
        allowed_end=own.any(0),
        labels=labels,
        label_sets=own[-1] | (emissions > 0),
    )
    return Problem._make([*map(cut, fields[:-1], problem[:-1]), problem.reverse])


def _run_both(query: str, small: Problem, launches: Launches) -> dict[str, tuple[Tensor, Tensor]]:
    emissions, device = small.emissions, launches.problem.emissions.device
    if query == "forward":
        leaves = {
            name: getattr(small, name).requires_grad_()
            for name in Gradients._fields
            if getattr(small, name) is not None
        }
        values = reference.value(small)
        gradients = torch.autograd.grad(values.sum(), list(leaves.values()))
        expected = {"value": values, **dict(zip(leaves, gradients, strict=True))}
        found = {name: torch.empty_like(each, device=device) for name, each in expected.items()}
        launches.forward(found["value"], False)
        ones = torch.ones_like(found["value"])
        launches.backward(ones, False, Gradients._make(map(found.get, Gradients._fields)))
        return {
            name if name == "value" else f"gradient of {name}": (found[name], expected[name])
            for name in expected
        }
    noise = torch.linspace(0.1, 0.9, _BATCH * _DRAWS * emissions.shape[1], device="cpu")
    noise = noise.view(_BATCH, _DRAWS, -1).to(emissions.dtype)
    wanted = getattr(reference, query)(small, *[noise] * (query == "sample"))
    result = torch.empty(wanted.shape, dtype=wanted.dtype, device=device)
    if query in ("decode", "sample"):
        launches.choose_labels(noise.to(device) if query == "sample" else None, result)
    else:
        getattr(launches, query)(result)
    return {f"result of {query}": (result, wanted)}


def compare(
    query: str, problem: Problem, form: Form, walkers: Walkers
) -> dict[str, tuple[Tensor, Tensor]]:
    """The kernels' results and the reference's. If both walkers are launched, each gets a tree."""
    device, pairs = problem.emissions.device, {}
    for is_wide in (False, True) if all(walkers) else (False,):
        small = make_like(problem, is_wide)
        moved = Problem._make(
            x.to(device, copy=True) if isinstance(x, Tensor) else x for x in small
        )
        launches = Launches(moved, form, walkers, record_of(device).tensor, None, query == "decode")
        for name, pair in _run_both(query, small, launches).items():
            # A result may be nothing but rounding, so a 1 gives its error a scale.
            found, expected = (pad(each.flatten(), (0, 1), value=1) for each in pair)
            pairs[f"{name} of a wide tree" if is_wide else name] = found, expected
    return pairs
