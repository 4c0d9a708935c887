"""A ratio means nothing unless both sides compute the same thing."""

import pytest

from bench.convlstm.case import MODES
from bench.models import events, interactions
from bench.report import OURS
from bench.suites.model_sweep import workload
from bench.timing import check_agreement

CASES = [
    events.Case(6, 8, "relative", only_valid=True),
    events.Case(40, 80, "raw", only_valid=False),
    interactions.Case(2, 4, (64, 80), "resnet18", 8, differences=True, frozen=False),
    interactions.Case(2, 4, (64, 80), "mobilenetv3_small_100", 8, differences=False, frozen=True),
]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_plain_equivalent_of_each_model_agrees(case, mode):
    small = workload("small", case, mode)
    results = {contender: build()() for contender, build in small.contenders.items()}
    assert len(results[OURS]) > 1 or mode == "inference"
    for contender in results.keys() - {OURS}:
        check_agreement(results[OURS], results[contender], small.tolerance, OURS, contender)
