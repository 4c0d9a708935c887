"""Layers of published models on the CPU, beside every peer."""

from collections.abc import Iterator
from functools import partial

from bench.convlstm import plain, runtimes
from bench.convlstm.case import INFERENCE, MODES
from bench.convlstm.workloads import PUBLISHED, workload
from bench.registry import Builder, Settings, Suite, Workload
from bench.tables import Subsets, speed_tables


def workloads(settings: Settings) -> Iterator[Workload]:
    for mode in MODES:
        for name, case in PUBLISHED.items():
            peers: dict[str, Builder] = {
                "compiled": partial(plain.build, case, mode, channels_last=True, compiled=True)
            }
            if mode == INFERENCE:
                peers["ONNX Runtime"] = partial(runtimes.build_onnx_runtime, case)
                peers["OpenVINO"] = partial(runtimes.build_openvino, case)
            yield workload(name, case, mode, peers)


SUBSETS: Subsets = {"k >= 3": lambda result: PUBLISHED[result.name].kernel >= 3}
SUITE = Suite(workloads, tables=partial(speed_tables, subsets=SUBSETS))
