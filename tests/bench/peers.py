"""A ratio means nothing unless both sides compute the same thing."""

import pytest

from bench.report import OURS
from bench.timing import check_agreement


def check_peers(workload, skip=()):
    """Checks every contender against ours, but those in `skip`, and returns our results.

    If a peer's package is missing, the test counts as skipped once the others have passed.
    """
    ours = workload.contenders[OURS]()()
    others, missing = workload.contenders.keys() - {OURS, *skip}, []
    assert others
    for other in others:
        try:
            call = workload.contenders[other]()
        except ModuleNotFoundError as error:
            missing.append(error.name)
            continue
        leeway = (workload.absolute_tolerance, workload.has_nan)
        check_agreement(ours, call(), workload.tolerance, OURS, other, *leeway)
    if missing:
        pytest.skip(f"not installed: {', '.join(missing)}")
    return ours
