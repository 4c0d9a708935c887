"""Seeded random shapes through every interface, to find where we lead by the least."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from bench.convlstm.case import MODES, Case
from bench.convlstm.workloads import workload
from bench.registry import Settings, Suite, Workload
from bench.report import Result
from bench.tables import Columns, sweep_tables

# Each kind's interface and its number of map axes. They take turns, the layer most often.
KINDS = {
    "layer": ("layer", 2),
    "cell": ("cell", 2),
    "compat": ("compat", 2),
    "1d": ("layer", 1),
    "3d": ("layer", 3),
}
TURNS = ("layer", "cell", "compat", "1d", "layer", "cell", "3d", "layer")
KERNELS = {1: (1, 3, 3, 5, 7, 9), 2: (1, 2, 3, 3, 3, 3, 3, 3, 5, 5, 7), 3: (1, 3, 3, 3, 5)}
LONGEST_SIDES = {1: 4096, 2: 256, 3: 48}
AUTOCAST_SHARE = 0.15


def draw_case(generator: random.Random, kind: str, device: str) -> Case:
    def between(least: float, most: float) -> int:
        return round(math.exp(generator.uniform(math.log(least), math.log(most))))

    def channels(least: int) -> int:
        count = between(least, 512)
        return 2 ** round(math.log2(count)) if generator.random() < 0.5 else count

    interface, axes = KINDS[kind]
    side = between(4, LONGEST_SIDES[axes])
    size = tuple(between(0.6 * side, 1.4 * side) for _ in range(axes))
    batch_first = interface == "compat" or (interface == "layer" and generator.random() < 0.5)
    return Case(
        *(between(1, 32), between(2, 30), channels(1), channels(4), size),
        kernel=generator.choice(KERNELS[axes]),
        interface=interface,
        options={"batch_first": True} if batch_first else {},
        device=device,
    )


def cost_gflop(case: Case, mode: str) -> float:
    """The arithmetic, plus what the plain loop's memory traffic costs in the same unit."""
    positions = case.batch * math.prod(case.size)
    channels = case.in_channels + case.hidden_channels
    taps = case.kernel ** len(case.size) * channels
    # The gates cost about 100 taps, and loading a weight about 30 positions.
    cost = case.flops(mode) * (1 + 100 / taps) * (1 + 30 / positions) / 1e9
    return cost if case.autocast is None else 15 * cost  # Most CPUs only emulate bf16.


def workloads(settings: Settings) -> Iterator[Workload]:
    generator = random.Random(settings.seed)
    for index in range(settings.count):
        kind, mode = TURNS[index % len(TURNS)], generator.choice(MODES)
        autocast = torch.bfloat16 if generator.random() < AUTOCAST_SHARE else None
        while True:
            case = replace(draw_case(generator, kind, settings.device), autocast=autocast)
            if settings.max_gflop / 1000 <= cost_gflop(case, mode) <= settings.max_gflop:
                break
        yield workload(f"{index}-{kind}{'-autocast' if autocast else ''}", case, mode)


def tables(results: Sequence[Result], columns: Columns) -> str:
    groups: dict[str, list[Result]] = {}
    for result in results:
        _, kind, *autocast = result.name.split("-")
        # Where PyTorch emulates bf16, the ratios under autocast would flatter every other mean.
        in_fp32 = (kind, result.mode, f"threads: {result.threads}", "**all in fp32**")
        for group in autocast or in_fp32:
            groups.setdefault(group, []).append(result)
    threads = [f"threads: {count}" for count in sorted({result.threads for result in results})]
    order = [*KINDS, *MODES, *threads, "**all in fp32**", "autocast"]
    return sweep_tables({group: groups.get(group, []) for group in order}, results, columns)


SUITE = Suite(workloads, seconds=0.25, tables=tables)
