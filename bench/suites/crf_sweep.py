"""Seeded random trees, sizes and kinds of scores through every CRF call."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from bench.registry import Settings, Suite, Workload
from bench.report import Result
from bench.sweeps import log_uniform
from bench.tables import Columns, sweep_table
from bench.tree_crf import case as cases
from bench.tree_crf.scores import STRUCTURES
from bench.tree_crf.workloads import workload

TREES = (cases.chain, cases.chain, cases.random_tree, cases.random_tree, cases.star)
STRUCTURED_SHARE = 0.7  # About half of those that are kept, since more of them pass the cap.
UNKNOWN_SHARES = (0.0, 0.0, 0.01, 0.4)


def draw_case(generator: random.Random, mode: str, device: str) -> cases.Case:
    between = partial(log_uniform, generator)
    tree = generator.choice(TREES)
    nodes = between(2, 500 if tree is cases.chain else 5000)
    tables: Any = generator.choice(("shared", "shared", "per edge", "per edge", "per sample"))
    own_trees = generator.random() < (0.1 if tables == "per edge" else 0.4)
    case = cases.Case(between(1, 512), nodes, between(2, 512), tree, tables, own_trees, device)
    # The peers' second derivatives are too imprecise on anything but noise.
    if mode != cases.MARGINALS_TRAINING and generator.random() < STRUCTURED_SHARE:
        case = replace(case, structure=generator.choice(list(STRUCTURES)))
    if mode == cases.TRAINING:
        case = replace(case, unknown_share=generator.choice(UNKNOWN_SHARES))
    return case


def cost_gflop(case: cases.Case) -> float:
    """A table of its own, or a sum in log space, costs an edge about as much as 60 products do."""
    own_table = case.tables == "per sample" or (case.own_trees and case.tables == "per edge")
    per_pair = (
        60 if own_table or case.structure else 1 + 60 / case.batch * (case.tables == "per edge")
    )
    return 6 * case.batch * case.nodes * case.labels * (case.labels * per_pair + 200) / 1e9


def workloads(settings: Settings) -> Iterator[Workload]:
    generator = random.Random(settings.seed)
    for index in range(settings.count):
        mode = cases.MODES[index % len(cases.MODES)]
        case = draw_case(generator, mode, settings.device)
        while cost_gflop(case) > settings.max_gflop:
            case = draw_case(generator, mode, settings.device)
        yield workload(f"{index}-{'structured' if case.structure else 'noise'}", case, mode)


def tables(results: Sequence[Result], columns: Columns) -> str:
    groups = {mode: [result for result in results if result.mode == mode] for mode in cases.MODES}
    for kind in ("noise", "structured"):
        groups[kind] = [result for result in results if result.name.endswith(kind)]
    return sweep_table({**groups, "**all**": list(results)})


SUITE = Suite(workloads, devices=("cpu", "cuda"), seconds=0.1, count=50, tables=tables)
