"""The published shapes, and the workload that sets a case beside its peers."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch

from bench.convlstm import ncnn_peer, ours, plain, runtimes
from bench.convlstm.case import Case
from bench.registry import INFERENCE, TRAINING, Builder, Workload
from bench.report import OURS

# Layers of published models, with batches and lengths that suit a CPU.
PUBLISHED = {
    "paper": Case(12, 19, 256, 256, (6, 6), 3),
    "egocentric": Case(4, 10, 512, 512, (7, 7), 3),
    "digits": Case(4, 10, 128, 128, (16, 16), 5),
    "radar": Case(2, 5, 8, 64, (96, 96), 3),
    "satellite": Case(1, 10, 10, 160, (64, 64), 3),
    "small": Case(4, 10, 3, 16, (32, 32), 3),
    "stream": Case(1, 10, 64, 64, (45, 60), 3, interface="cell", caches_weights=True),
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
    """Ours beside the eager loops, and beside `more_peers`."""
    contenders: dict[str, Builder] = {OURS: partial(ours.build, case, mode)}
    # PyTorch's 1-D convolutions have no channels-last kernels.
    layouts = {"": False, "channels-last": True} if len(case.size) > 1 else {"": False}
    for hoisted in (False, True):
        for layout, channels_last in layouts.items():
            peer = f"{'hoisted' * hoisted} {layout}".strip() or "eager"
            contenders[peer] = partial(
                plain.build, case, mode, channels_last=channels_last, hoisted=hoisted
            )
    is_plain = case.options.keys() <= {"batch_first"} and case.call_option is None
    return Workload(
        name,
        mode,
        {**contenders, **(more_peers or {})},
        shape=case.describe(),
        flops=case.flops(mode) if is_plain else 0,
        tolerance=_tolerance(case, mode),
        has_nan=case.values == "one NaN",
    )


def strongest_peers(case: Case, mode: str) -> dict[str, Builder]:
    """The peers that need seconds to prepare each shape. The other runtimes run only the LSTM."""
    peers: dict[str, Builder] = {
        "compiled": partial(plain.build, case, mode, channels_last=True, compiled=True)
    }
    if mode == INFERENCE and case.cell == "LSTM":
        peers["ONNX Runtime"] = partial(runtimes.build_onnx_runtime, case)
        peers["OpenVINO"] = partial(runtimes.build_openvino, case)
        peers["ncnn"] = partial(ncnn_peer.build, case)
    return peers


def _tolerance(case: Case, mode: str) -> float:
    if case.autocast is not None:  # The peers keep c, and sum the gradients, in 16 bits.
        return 8 * torch.finfo(case.autocast).eps
    if case.values:  # Sums of large values have lost digits before any contender's gates see them.
        return 2e-3
    # Rounding moves about one value in a million across a kink, which changes its whole gradient.
    has_kinks = "activation" in case.options or "gate_activation" in case.options
    return 1e-2 if has_kinks and mode == TRAINING else 1e-4
