"""What the sweeps share: the draws, and the tables' groups."""

import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from bench.convlstm.case import MODES
from bench.registry import Settings, Workload
from bench.report import Result
from bench.tables import Columns, sweep_table

AUTOCAST_SHARE = 0.15
AUTOCAST_COST = 15  # Most CPUs only emulate bf16.
MOST_DRAWS = 2000  # A low cap may leave no room for a kind, which then misses its turn.
# By the number of map axes.
KERNELS = {1: (1, 3, 3, 5, 7, 9), 2: (1, 2, 3, 3, 3, 3, 3, 3, 5, 5, 7), 3: (1, 3, 3, 3, 5)}
LONGEST_SIDES = {1: 4096, 2: 256, 3: 48}


def log_uniform(generator: random.Random, least: float, most: float) -> int:
    return round(math.exp(generator.uniform(math.log(least), math.log(most))))


def draw_channels(generator: random.Random, least: int) -> int:
    """Half of the counts are powers of two."""
    count = log_uniform(generator, least, 512)
    return 2 ** round(math.log2(count)) if generator.random() < 0.5 else count


def draw_size(generator: random.Random, axes: int) -> tuple[int, ...]:
    side = log_uniform(generator, 4, LONGEST_SIDES[axes])
    return tuple(log_uniform(generator, 0.6 * side, 1.4 * side) for _ in range(axes))


def draw_kernel(generator: random.Random, axes: int) -> int:
    return generator.choice(KERNELS[axes])


def draw_workloads(
    settings: Settings,
    turns: Sequence[str],
    draw_case: Callable[[random.Random, str, str], Any],
    cost_gflop: Callable[[Any, str], float],
    workload: Callable[[str, Any, str], Workload],
) -> Iterator[Workload]:
    """The kinds in `turns` take turns. A case is drawn again until its cost is within the cap."""
    generator = random.Random(settings.seed)
    for index in range(settings.count):
        kind, mode = turns[index % len(turns)], generator.choice(MODES)
        autocast = torch.bfloat16 if generator.random() < AUTOCAST_SHARE else None
        for _ in range(MOST_DRAWS):
            case = replace(draw_case(generator, kind, settings.device), autocast=autocast)
            cost = cost_gflop(case, mode) * (AUTOCAST_COST if autocast else 1)
            if settings.max_gflop / 1000 <= cost <= settings.max_gflop:
                yield workload(f"{index}-{kind}{'-autocast' if autocast else ''}", case, mode)
                break


def tables_by_kind(kinds: Iterable[str], results: Sequence[Result], columns: Columns) -> str:
    groups: dict[str, list[Result]] = {}
    for result in results:
        _, kind, *autocast = result.name.split("-")
        # Where PyTorch emulates bf16, the ratios under autocast would flatter every other mean.
        for group in autocast or (kind, "**all in fp32**"):
            groups.setdefault(group, []).append(result)
    order = [*kinds, "**all in fp32**", "autocast"]
    return sweep_table({group: groups.get(group, []) for group in order})
