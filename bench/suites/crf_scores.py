"""CRFs with structured tables, confident scores and unknown labels, beside noise of one shape."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from bench.registry import Settings, Suite, Workload
from bench.report import Result
from bench.tables import Columns, format_ratio, side_by_side
from bench.tree_crf.case import DECODING, TRAINING, Case, chain
from bench.tree_crf.workloads import PUBLISHED, Ours, build, workload

NOISE = "noise"
TAGGING = PUBLISHED["tagging"]
HMM = Case(4, 500, 64, chain)

CASES = {
    "confident": replace(TAGGING, structure="confident"),
    "constrained": replace(TAGGING, structure="constrained"),
    "one-unknown": replace(TAGGING, unknown_share=1e-9),
    "many-unknown": replace(TAGGING, structure="constrained", unknown_share=0.4),
    "confident-unknown": replace(TAGGING, structure="constrained and confident", unknown_share=0.4),
    "constrained-trees": replace(PUBLISHED["dependency"], structure="constrained and confident"),
    "left-to-right": replace(HMM, structure="left-to-right"),
    "left-to-right-batch": Case(32, 200, 16, chain, structure="left-to-right"),
    "banded": replace(HMM, structure="banded"),
    "gaussian": replace(HMM, structure="Gaussian"),
    "gaussian-unknown": replace(HMM, structure="Gaussian", unknown_share=0.4),
}


def workloads(settings: Settings) -> Iterator[Workload]:
    for mode in (TRAINING, DECODING):
        for name, case in CASES.items():
            if mode == TRAINING or not case.unknown_share:
                noise = partial(build, Ours, replace(case, structure=None, unknown_share=0), mode)
                only_checked = workload(name, case, mode).without(lambda peer: True)
                yield replace(only_checked, baselines={NOISE: noise})


def tables(results: Sequence[Result], columns: Columns) -> str:
    return side_by_side(results, lambda result: format_ratio(result.cost_over(NOISE)))


SUITE = Suite(workloads, threads=(1,), seconds=0.5, tables=tables)
