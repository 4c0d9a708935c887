"""Seeded random shapes through every interface, to find where we lead by the least."""

import math
import random
from collections.abc import Iterator
from functools import partial

from bench.convlstm.case import Case
from bench.convlstm.workloads import workload
from bench.registry import Settings, Suite, Workload
from bench.sweeps import (
    draw_channels,
    draw_kernel,
    draw_size,
    draw_workloads,
    log_uniform,
    tables_by_kind,
)

# Each kind's cell, interface and number of map axes. They take turns, the layer most often.
KINDS = {
    "layer": ("LSTM", "layer", 2),
    "cell": ("LSTM", "cell", 2),
    "compat": ("LSTM", "compat", 2),
    "1d": ("LSTM", "layer", 1),
    "3d": ("LSTM", "layer", 3),
    "gru": ("GRU", "layer", 2),
    "gru cell": ("GRU", "cell", 2),
}
TURNS = ("layer", "cell", "compat", "1d", "gru", "layer", "cell", "3d", "layer", "gru cell")


def draw_case(generator: random.Random, kind: str, device: str) -> Case:
    between = partial(log_uniform, generator)
    channels = partial(draw_channels, generator)
    cell, interface, axes = KINDS[kind]
    size = draw_size(generator, axes)
    batch_first = interface == "compat" or (interface == "layer" and generator.random() < 0.5)
    options = {"batch_first": True} if batch_first else {}
    if cell == "GRU":
        options["reset_after"] = generator.random() < 0.5
    return Case(
        *(between(1, 32), between(2, 30), channels(1), channels(4), size),
        kernel=draw_kernel(generator, axes),
        interface=interface,
        options=options,
        device=device,
        cell=cell,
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


SUITE = Suite(workloads, seconds=0.1, count=60, tables=partial(tables_by_kind, KINDS))
