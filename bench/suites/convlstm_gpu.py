"""Layers of published models on a GPU, under bfloat16 autocast."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from bench import gpu
from bench.convlstm import plain
from bench.convlstm.case import MODES, TRAINING, Case
from bench.convlstm.workloads import PUBLISHED_FOR_GPU, workload
from bench.registry import Builder, Settings, Suite, Workload
from bench.report import OURS, Result
from bench.tables import Columns, format_bytes


def least_bytes(case: Case, mode: str) -> float:
    """Reads float32 frames and weights, and writes a 16-bit output; in training, gradients too."""
    positions = case.batch * case.steps * math.prod(case.size)
    taps = case.kernel ** len(case.size)
    weights = taps * (case.in_channels + case.hidden_channels) * 4 * case.hidden_channels
    once = positions * (4 * case.in_channels + 2 * case.hidden_channels) + 4 * weights
    return once * (2 if mode == TRAINING else 1)


def gpu_workload(name: str, case: Case, mode: str) -> Workload:
    compiled = partial(plain.build, case, mode, channels_last=True, compiled=True)
    base = workload(name, case, mode, {"compiled": compiled})
    contenders: dict[str, Builder] = {
        contender: build if contender == OURS else partial(gpu.with_tuned_cudnn, build)
        for contender, build in base.contenders.items()
    }
    tuned = replace(base, contenders=contenders, least_bytes=least_bytes(case, mode))
    return gpu.with_graphs(tuned, (OURS, "channels-last", "hoisted channels-last", "compiled"))


def workloads(settings: Settings) -> Iterator[Workload]:
    for mode in MODES:
        for name, case in PUBLISHED_FOR_GPU.items():
            case = replace(case, device=settings.device, autocast=torch.bfloat16)
            yield gpu_workload(name, case, mode)


def _memory(result: Result) -> str:
    if not result.peak_bytes:
        return ""
    ours = result.peak_bytes[OURS]
    return f"{format_bytes(ours)} ({ours / result.peak_bytes[result.fastest_peer()]:.2f})"


def _first_call(result: Result) -> str:
    return f"{result.first_call_seconds[OURS]:.1f} s" if result.first_call_seconds else ""


COLUMNS: Columns = {
    "Of the roofline": lambda result: f"{result.floor_seconds / result.seconds[OURS]:.0%}",
    "Peak memory (of the peer's)": _memory,
    "First call": _first_call,
}
SUITE = Suite(workloads, devices=("cuda",), columns=COLUMNS, tables=gpu.tables)
