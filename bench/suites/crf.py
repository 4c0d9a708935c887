"""Tree CRFs of the sizes that published models use, beside every peer."""

from collections.abc import Iterator
from dataclasses import replace

from bench.registry import Settings, Suite, Workload
from bench.tree_crf.case import DECODING, TRAINING
from bench.tree_crf.workloads import LONG_CHAIN, PUBLISHED, workload


def workloads(settings: Settings) -> Iterator[Workload]:
    # The long chain's only peers run on a CPU.
    cases = PUBLISHED | ({"long": LONG_CHAIN} if settings.device == "cpu" else {})
    for mode in (TRAINING, DECODING):
        for name, case in cases.items():
            yield workload(name, replace(case, device=settings.device), mode, every_peer=True)


SUITE = Suite(workloads, devices=("cpu", "cuda"), seconds=0.5)
