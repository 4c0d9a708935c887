"""What the CRF's modules and further queries cost, in calls of the op on the same chains."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fastconvlstm
from bench.registry import Call, Settings, Suite, Workload
from bench.report import OURS, Result
from bench.tables import Columns, format_ratio, format_seconds, markdown_table
from bench.tree_crf.case import DECODING, TRAINING
from bench.tree_crf.workloads import PUBLISHED, Ours, build
from fastconvlstm import compat, functional

CASE = PUBLISHED["tagging"]
OP = "op"
MODULES: dict[str, Callable[[int], Any]] = {
    "ChainCRF": fastconvlstm.ChainCRF,
    "compat.CRF": partial(compat.CRF, batch_first=True),
}


def build_module(make: Callable[[int], Any], mode: str, is_masked: bool) -> Call:
    """The mask hides no step, so that the work is the op's."""
    tensors, module = CASE.tensors(requires_grad=mode == TRAINING), make(CASE.labels)
    mask = torch.ones_like(tensors.labels, dtype=torch.bool) if is_masked else None
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter)
    trained = [tensors.emissions, *module.parameters()]

    def train() -> Sequence[Tensor]:
        loss = module(tensors.emissions, tensors.labels, mask=mask, reduction="mean")
        return torch.autograd.grad(loss, trained)

    return train if mode == TRAINING else lambda: [module.decode(tensors.emissions, mask=mask)]


def build_query(name: str, *arguments: int, with_gradient: bool = False) -> Call:
    tensors = CASE.tensors(requires_grad=with_gradient)
    function: Callable[..., Any] = getattr(functional, f"tree_crf_{name}")
    problem = (tensors.emissions, tensors.transitions, tensors.parents)
    query = partial(function, *problem, *arguments, start=tensors.start)
    return (lambda: torch.autograd.grad(query().sum(), tensors.scores)) if with_gradient else query


def workloads(settings: Settings) -> Iterator[Workload]:
    """A workload's mode is the call of the op that it is set against."""
    calls = [
        (name + "-masked" * is_masked, mode, partial(build_module, make, mode, is_masked))
        for name, make in MODULES.items()
        for is_masked in (False, True)
        for mode in (TRAINING, DECODING)
    ]
    calls += [
        ("top-5", DECODING, partial(build_query, "topk", 5)),
        ("one-sample", TRAINING, partial(build_query, "sample", 1)),
        ("entropy", TRAINING, partial(build_query, "entropy")),
        ("entropy-and-gradient", TRAINING, partial(build_query, "entropy", with_gradient=True)),
        ("pair-marginals", TRAINING, partial(build_query, "pair_marginals")),
    ]
    for name, mode, ours in calls:
        baselines = {OP: partial(build, Ours, CASE, mode)}
        yield Workload(name, mode, {OURS: ours}, str(CASE), baselines=baselines)


def tables(results: Sequence[Result], columns: Columns) -> str:
    rows = [
        {
            "Call": result.name,
            "Threads": str(result.threads),
            "Time": format_seconds(result.seconds[OURS]),
            "Set against the op's": result.mode,
            "Cost": format_ratio(result.cost_over(OP)),
        }
        for result in results
    ]
    return markdown_table(rows)


SUITE = Suite(workloads, threads=(1,), seconds=0.5, tables=tables)
