"""Tree CRFs of the sizes that published models use, beside every peer."""

from collections.abc import Iterator
from dataclasses import replace

from bench.registry import Settings, Suite, Workload
from bench.tree_crf.case import DECODING, TRAINING
from bench.tree_crf.workloads import PUBLISHED, workload


def workloads(settings: Settings) -> Iterator[Workload]:
    for mode in (TRAINING, DECODING):
        for name, case in PUBLISHED.items():
            yield workload(name, replace(case, device=settings.device), mode, libraries=True)


SUITE = Suite(workloads, devices=("cpu", "cuda"), chart_title="Tree CRF")
