"""Seeded random shapes through every interface, to find where we lead by the least."""

import math
import random
from collections.abc import Iterator
from functools import partial

from bench.convlstm.case import Case
from bench.convlstm.workloads import workload
from bench.registry import Settings, Suite, Workload
from bench.sweeps import draw_workloads, log_uniform, tables_by_kind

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


def draw_case(generator: random.Random, kind: str, device: str) -> Case:
    between = partial(log_uniform, generator)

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
    return case.flops(mode) * (1 + 100 / taps) * (1 + 30 / positions) / 1e9


def workloads(settings: Settings) -> Iterator[Workload]:
    return draw_workloads(settings, TURNS, draw_case, cost_gflop, workload)


SUITE = Suite(workloads, seconds=0.25, tables=partial(tables_by_kind, KINDS))
