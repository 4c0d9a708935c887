"""Tree CRFs of the sizes that published models use, and one long chain, beside every peer."""

from collections.abc import Iterator

from bench.registry import Settings, Suite, Workload
from bench.tree_crf.case import DECODING, TRAINING
from bench.tree_crf.workloads import LONG_CHAIN, PUBLISHED, workload


def workloads(settings: Settings) -> Iterator[Workload]:
    for mode in (TRAINING, DECODING):
        for name, case in (PUBLISHED | {"long": LONG_CHAIN}).items():
            yield workload(name, case, mode, every_peer=True)


SUITE = Suite(workloads, seconds=0.5)
