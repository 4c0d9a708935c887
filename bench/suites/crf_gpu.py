"""Tree CRFs of published sizes on a GPU, as plain calls and in CUDA graphs."""

from collections.abc import Iterator
from dataclasses import replace

from bench import gpu
from bench.registry import Settings, Suite, Workload
from bench.report import OURS
from bench.tree_crf.case import DECODING, TRAINING, Case
from bench.tree_crf.workloads import PUBLISHED, workload


def gpu_workload(name: str, case: Case, mode: str) -> Workload:
    # The packages for chains read values on the host. So do the levels, if the trees keep changing.
    peers = [] if case.own_trees else ["levels", "levels, batch last"]
    return gpu.with_graphs(workload(name, case, mode, every_peer=True), [OURS, *peers])


def workloads(settings: Settings) -> Iterator[Workload]:
    for mode in (TRAINING, DECODING):
        for name, case in PUBLISHED.items():
            yield gpu_workload(name, replace(case, device=settings.device), mode)


SUITE = Suite(workloads, devices=("cuda",), seconds=0.5, tables=gpu.tables)
