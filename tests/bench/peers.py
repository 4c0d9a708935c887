"""A ratio means nothing unless both sides compute the same thing."""

from bench.report import OURS
from bench.timing import check_agreement


def check_peers(workload, skip=()):
    """Checks every peer against ours, but those in `skip`, and returns our results."""
    ours = workload.contenders[OURS]()()
    peers = workload.contenders.keys() - {OURS, *skip}
    assert peers
    for peer in peers:
        results = workload.contenders[peer]()()
        leeway = (workload.absolute_tolerance, workload.has_nan)
        check_agreement(ours, results, workload.tolerance, OURS, peer, *leeway)
    return ours
