"""The published shapes, and the workload that sets a case beside its peers."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch

from bench.convlstm import ours, plain, plain_options
from bench.convlstm.case import TRAINING, Case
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
# The same layers with their published batches and lengths.
PUBLISHED_FOR_GPU = PUBLISHED | {
    "egocentric": replace(PUBLISHED["egocentric"], batch=32, steps=25),
    "digits": replace(PUBLISHED["digits"], batch=16, steps=19),
    "radar": replace(PUBLISHED["radar"], steps=20),
    "satellite": replace(PUBLISHED["satellite"], batch=4, steps=40, size=(128, 128)),
    "pointwise": replace(PUBLISHED["pointwise"], batch=8, steps=21),
}


def workload(
    name: str, case: Case, mode: str, more_peers: Mapping[str, Builder] | None = None
) -> Workload:
    """Ours beside the eager loop in both memory formats, and beside `more_peers`."""
    is_plain = case.options.keys() <= {"batch_first"} and case.call_option is None
    build_peer = plain.build if is_plain else plain_options.build
    contenders: dict[str, Builder] = {
        OURS: partial(ours.build, case, mode),
        "eager": partial(build_peer, case, mode),
    }
    if len(case.size) > 1:
        contenders["channels-last"] = partial(build_peer, case, mode, channels_last=True)
    return Workload(
        name,
        mode,
        {**contenders, **(more_peers or {})},
        shape=case.describe(),
        flops=case.flops(mode) if is_plain else 0,
        tolerance=_tolerance(case, mode),
    )


def _tolerance(case: Case, mode: str) -> float:
    if case.autocast is not None:  # The peers keep c, and sum the gradients, in 16 bits.
        return 8 * torch.finfo(case.autocast).eps
    # Rounding moves about one value in a million across a kink, which changes its whole gradient.
    has_kinks = "activation" in case.options or "gate_activation" in case.options
    return 1e-2 if has_kinks and mode == TRAINING else 1e-4
