"""The published shapes, and the workload that sets a case beside its peers."""

from collections.abc import Mapping
from functools import partial

from bench.convlstm import ours, plain
from bench.convlstm.case import Case
from bench.registry import Builder, Workload
from bench.report import OURS

# Layers of published models, with batches and lengths that suit a CPU.
PUBLISHED = {
    "paper": Case(12, 19, 256, 256, (6, 6), 3),
    "egocentric": Case(4, 10, 512, 512, (7, 7), 3),
    "digits": Case(4, 10, 128, 128, (16, 16), 5),
    "radar": Case(2, 5, 8, 64, (96, 96), 3),
    "satellite": Case(1, 10, 10, 160, (64, 64), 3),
    "small": Case(4, 10, 3, 16, (32, 32), 3),
    "stream": Case(1, 10, 64, 64, (45, 60), 3, interface="cell"),
    "pointwise": Case(2, 10, 128, 128, (32, 40), 1),
}


def workload(
    name: str, case: Case, mode: str, more_peers: Mapping[str, Builder] | None = None
) -> Workload:
    """Ours beside the eager loop in both memory formats, and beside `more_peers`."""
    contenders: dict[str, Builder] = {
        OURS: partial(ours.build, case, mode),
        "eager": partial(plain.build, case, mode),
    }
    if len(case.size) > 1:
        contenders["channels-last"] = partial(plain.build, case, mode, channels_last=True)
    return Workload(
        name,
        mode,
        {**contenders, **(more_peers or {})},
        shape=case.describe(),
        flops=case.flops(mode),
        tolerance=1e-4 if case.autocast is None else 5e-2,
    )
