"""Whole models: as they are, with `optimize`, and with our layers in the place of their own."""

from collections.abc import Callable, Iterator
from functools import partial

from torch import nn

import fastconvlstm
from bench.convlstm.case import MODES
from bench.models import networks
from bench.models.cells import fuse
from bench.models.optimized import OURS_CHANNELS_LAST, Case, build, workload
from bench.registry import Builder, Settings, Suite, Workload, left_out
from bench.report import OURS, Result
from bench.tables import Columns, format_ratio, speed_up_of

FUSED = f"{OURS} with fused layers"


def sequence(make: Callable[[], nn.Module], *shape: int) -> Case:
    steps, batch, channels, height, width = shape
    return Case(make, shape, f"B={batch} T={steps} C={channels} {height}x{width}", is_sequence=True)


CASES = {
    "forecaster": sequence(networks.EncoderForecaster, 5, 2, 1, 64, 64),
    "u-net": sequence(networks.RecurrentUNet, 4, 1, 5, 64, 96),
    "predrnn": sequence(networks.PredRNN, 6, 2, 16, 16, 16),
    "groupnorm": sequence(networks.GroupNormLSTM, 5, 2, 16, 32, 32),
    "raft": sequence(networks.Raft, 2, 1, 3, 128, 160),
    "resnet18": Case(
        partial(networks.classifier, "torchvision/resnet18"), (4, 3, 224, 224), "B=4 C=3 224x224"
    ),
}
FUSABLE = (networks.EncoderForecaster, networks.RecurrentUNet)


def model_workload(name: str, case: Case, mode: str, is_fusable: bool) -> Workload:
    more: dict[str, Builder] = {"compiled": left_out("whole models are too slow to compile")}
    if is_fusable:
        more[FUSED] = partial(build, case, mode, lambda model: fastconvlstm.optimize(fuse(model)))
    return workload(name, case, mode, more_contenders=more)


def workloads(settings: Settings) -> Iterator[Workload]:
    for name, case in CASES.items():  # Each model is built once for both modes.
        for mode in MODES:
            yield model_workload(name, case, mode, case.make in FUSABLE)


def _over_eager(result: Result) -> str:
    return format_ratio(result.seconds["eager"] / result.seconds[OURS])


COLUMNS: Columns = {
    "Over eager": _over_eager,
    "Ours channels-last": speed_up_of(OURS_CHANNELS_LAST),
    "With fused layers": speed_up_of(FUSED),
}
SUITE = Suite(workloads, seconds=1.0, columns=COLUMNS)
