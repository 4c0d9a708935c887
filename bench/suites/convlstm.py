"""Layers of published models on the CPU, beside every peer."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from bench.convlstm import plain, runtimes
from bench.convlstm.case import INFERENCE, MODES
from bench.convlstm.workloads import PUBLISHED, workload
from bench.registry import Builder, Settings, Suite, Workload


def workloads(settings: Settings) -> Iterator[Workload]:
    for mode in MODES:
        for name, case in PUBLISHED.items():
            peers: dict[str, Builder] = {
                "compiled": partial(plain.build, case, mode, channels_last=True, compiled=True)
            }
            if mode == INFERENCE:
                peers["ONNX Runtime"] = partial(runtimes.build_onnx_runtime, case)
                peers["OpenVINO"] = partial(runtimes.build_openvino, case)
            # A 1x1 kernel has no multiplications to save, so it would say nothing in the mean.
            yield replace(workload(name, case, mode, peers), in_mean=case.kernel > 1)


SUITE = Suite(workloads, chart_title="ConvLSTM")
