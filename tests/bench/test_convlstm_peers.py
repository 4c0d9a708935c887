"""A ratio means nothing unless both sides compute the same thing."""

from dataclasses import replace

import pytest

from bench.convlstm import ours, runtimes
from bench.convlstm.case import INFERENCE, MODES, Case
from bench.convlstm.workloads import workload
from bench.report import OURS
from bench.suites.options import CASES
from bench.timing import check_agreement


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", CASES)
def test_the_plain_equivalent_of_each_option_agrees(name, mode):
    case = CASES[name]
    case = replace(case, batch=2, steps=3, in_channels=min(case.in_channels, 2), hidden_channels=3)
    tiny = workload(name, case, mode)
    results = {contender: build()() for contender, build in tiny.contenders.items()}
    for contender in results.keys() - {OURS}:
        check_agreement(results[OURS], results[contender], tiny.tolerance, OURS, contender)


@pytest.mark.parametrize("interface", ["layer", "cell"])
@pytest.mark.parametrize("build", [runtimes.build_onnx_runtime, runtimes.build_openvino])
def test_the_other_runtimes_agree(build, interface):
    case = Case(2, 3, 2, 4, (5, 6), 3, interface)
    check_agreement(ours.build(case, INFERENCE)(), build(case)(), 1e-5, OURS, "the runtime")
