"""Seeded random sizes of the two papers' models, beside the same networks in plain PyTorch."""

import random
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from bench.models import events, interactions
from bench.registry import Settings, Suite, Workload
from bench.sweeps import draw_workloads, log_uniform, tables_by_kind

KINDS = ("events", "video", "frozen")

Case = events.Case | interactions.Case


def draw_case(generator: random.Random, kind: str, device: str) -> Case:
    between = partial(log_uniform, generator)
    is_on = generator.random() < 0.5
    if kind == "events":
        features = generator.choice(("relative", "raw"))
        return events.Case(between(1, 512), between(16, 512), features, only_valid=is_on)
    side = between(80, 256)
    return interactions.Case(
        *(between(1, 16), between(3, 32), (between(0.8 * side, side), side)),
        backbone=generator.choice(list(interactions.BACKBONES)),
        hidden_channels=between(8, 256),
        differences=is_on and kind == "video",
        frozen=kind == "frozen",
    )


def workload(name: str, case: Case, mode: str) -> Workload:
    if isinstance(case, events.Case):
        return events.workload(name, case, mode)
    return interactions.workload(name, case, mode)


def workloads(settings: Settings) -> Iterator[Workload]:
    # Under a layer's cap, only the lightest backbone would fit.
    settings = replace(settings, max_gflop=4 * settings.max_gflop)
    return draw_workloads(
        settings, KINDS, draw_case, lambda case, mode: case.cost_gflop(mode), workload
    )


SUITE = Suite(
    workloads, threads=(2,), seconds=0.25, count=24, tables=partial(tables_by_kind, KINDS)
)
