"""Runs a step's own command with the CPU standing in for a card, on tiny problems.

Usage: python -m bench.card.rehearsal MODULE [ARGUMENT ...]
"""

import os
import runpy
import sys
from dataclasses import replace
from functools import partial

# One that needs a card and is skipped, and one that does not.
_TESTS = [
    "tests/ops/crf/triton/test_card.py::test_a_call_never_waits_for_the_device",
    "tests/ops/crf/triton/test_kernels.py::test_too_many_nodes_are_refused_at_once",
]
_SLOW_TO_START = ["compiled*", "numba", "JAX", "hmmlearn"]


def _shrink_benchmarks() -> None:
    from bench import gpu
    from bench.convlstm.workloads import PUBLISHED, PUBLISHED_FOR_GPU
    from bench.suites import convlstm_gpu, crf_gpu
    from bench.tree_crf.workloads import PUBLISHED as PUBLISHED_CRFS

    for layers in (PUBLISHED, PUBLISHED_FOR_GPU):
        for name, layer in layers.items():
            layers[name] = replace(layer, batch=1, steps=2, in_channels=2, hidden_channels=8)
            layers[name] = replace(layers[name], size=(2, 2), kernel=1)
    for name, crf in PUBLISHED_CRFS.items():
        PUBLISHED_CRFS[name] = replace(crf, batch=2)
    gpu.capture = lambda call: call
    gpu.measure_ceilings = partial(gpu.measure_ceilings, side=64)  # type: ignore[assignment]
    for suite in (convlstm_gpu, crf_gpu):
        suite.SUITE = replace(suite.SUITE, devices=("cpu",))  # type: ignore[attr-defined]


def _sweep_in_the_interpreter() -> None:
    import torch

    from bench import tune_gpu

    tune_gpu.DEVICE, tune_gpu.STEPS = "cpu", 2
    tune_gpu.DTYPES["16-bit"] = torch.float16  # The interpreter has no bfloat16.
    tune_gpu.candidates = lambda table, backward, *_: [table[1 + backward][0]]  # type: ignore[assignment,index]
    tune_gpu.time_call = lambda call: 1.0
    tune_gpu.main()


def main() -> None:
    os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")
    module, *arguments = sys.argv[1:]
    if module == "pytest":  # The stage's own paths would take minutes to collect and interpret.
        if absent := [x for x in arguments if x.startswith("tests/") and not os.path.exists(x)]:
            sys.exit(f"no such tests: {absent}")
        arguments = [x for x in arguments if not x.startswith("tests/")]
        arguments += ["-n", "1", "-k", "triton", *_TESTS]
    if module == "bench":
        arguments += ["--device", "cpu", "--seconds", "0", "--threads", "1"]
        arguments += ["--without", *_SLOW_TO_START]
    sys.argv = [module, *arguments]
    if module.startswith("bench"):
        _shrink_benchmarks()
    if module == "bench.tune_gpu":
        _sweep_in_the_interpreter()
    else:
        runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
