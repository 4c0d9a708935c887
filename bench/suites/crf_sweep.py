"""Seeded random trees and sizes through every CRF call."""

import random
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from bench.registry import Settings, Suite, Workload
from bench.report import Result
from bench.sweeps import log_uniform
from bench.tables import Columns, sweep_tables
from bench.tree_crf import case as cases
from bench.tree_crf.workloads import workload

TREES = (cases.chain, cases.chain, cases.random_tree, cases.random_tree, cases.star)


def draw_case(generator: random.Random, device: str) -> cases.Case:
    between = partial(log_uniform, generator)
    tree = generator.choice(TREES)
    nodes = between(2, 500 if tree is cases.chain else 5000)
    tables: Any = generator.choice(("shared", "shared", "per edge", "per edge", "per sample"))
    own_trees = generator.random() < (0.1 if tables == "per edge" else 0.4)
    return cases.Case(between(1, 512), nodes, between(2, 512), tree, tables, own_trees, device)


def cost_gflop(case: cases.Case) -> float:
    """A table of its own costs an edge about as much as 60 products do."""
    own_table = case.tables == "per sample" or (case.own_trees and case.tables == "per edge")
    per_pair = 60 if own_table else 1 + 60 / case.batch * (case.tables == "per edge")
    return 6 * case.batch * case.nodes * case.labels * (case.labels * per_pair + 200) / 1e9


def workloads(settings: Settings) -> Iterator[Workload]:
    generator = random.Random(settings.seed)
    for index in range(settings.count):
        case = draw_case(generator, settings.device)
        while cost_gflop(case) > settings.max_gflop:
            case = draw_case(generator, settings.device)
        yield workload(str(index), case, cases.MODES[index % len(cases.MODES)])


def tables(results: Sequence[Result], columns: Columns) -> str:
    groups = {mode: [result for result in results if result.mode == mode] for mode in cases.MODES}
    return sweep_tables({**groups, "**all**": list(results)}, results, columns)


SUITE = Suite(workloads, devices=("cpu", "cuda"), seconds=0.25, tables=tables)
