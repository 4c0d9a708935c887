from dataclasses import replace
from functools import partial

import pytest

import fastconvlstm
from bench.convlstm.case import MODES
from bench.models import events, interactions
from bench.registry import Settings
from bench.suites import models, optimize_sweep
from bench.suites.model_sweep import workload
from tests.bench.peers import check_peers

CASES = [
    events.Case(6, 8, "relative", only_valid=True),
    events.Case(40, 80, "raw", only_valid=False),
    interactions.Case(2, 4, (64, 80), "resnet18", 8, differences=True, frozen=False),
    interactions.Case(2, 4, (64, 80), "mobilenetv3_small_100", 8, differences=False, frozen=True),
]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_plain_equivalent_of_each_model_agrees(case, mode):
    assert len(check_peers(workload("small", case, mode))) > 1 or mode == "inference"


def test_the_plain_video_model_runs_none_of_our_code():
    build_plain = workload("small", CASES[2], "inference").contenders["eager"]
    call = build_plain()
    with fastconvlstm.explain() as routes:
        call()
    assert not routes


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["forecaster", "u-net", "predrnn", "groupnorm"])
def test_a_model_computes_the_same_as_it_is_optimized_and_fused(name, mode):
    case = models.CASES[name]
    tiny = replace(case, make=partial(case.make, 8), shape=(2, *case.shape[1:3], 16, 16))
    check_peers(models.model_workload(name, tiny, mode, case.make in models.FUSABLE), {"compiled"})


def test_the_sweep_draws_convolutions_that_run():
    drawn = list(optimize_sweep.workloads(Settings(count=36, max_gflop=0.01)))
    assert len(drawn) == 30  # No classifier fits under this cap.
    for each in drawn:
        check_peers(each)
