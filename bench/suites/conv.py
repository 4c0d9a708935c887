"""Plain 3x3 and 5x5 convolutions of published models, beside the fastest way in PyTorch."""

from collections.abc import Iterator
from functools import partial

from torch import nn

from bench.convlstm.case import MODES
from bench.models.optimized import OURS_CHANNELS_LAST, Case, frozen, workload
from bench.registry import INFERENCE, Settings, Suite, Workload
from bench.tables import Columns, speed_up_of


def layer(batch: int, channels: int, filters: int, size: tuple[int, int], kernel: int) -> Case:
    make = partial(nn.Conv2d, channels, filters, kernel, padding=kernel // 2)
    description = f"B={batch} C={channels}>{filters} {size[0]}x{size[1]} k={kernel}"
    return Case(make, (batch, channels, *size), description, is_layer=True)


CASES = {
    "resnet-first": layer(8, 64, 64, (56, 56), 3),
    "resnet-third": layer(8, 256, 256, (14, 14), 3),
    "resnet-last": layer(8, 512, 512, (7, 7), 3),
    "u-net": layer(1, 128, 128, (112, 112), 3),
    "raft": layer(1, 128, 256, (46, 62), 3),
    "alexnet": layer(8, 64, 192, (27, 27), 5),
    "predrnn": layer(4, 128, 512, (16, 16), 5),
}


def workloads(settings: Settings) -> Iterator[Workload]:
    for mode in MODES:
        for name, case in CASES.items():
            # In training, the compiler has nothing to pack or to fuse, and calls the same kernels.
            compiled = {"compiled": frozen(case, mode)} if mode == INFERENCE else {}
            yield workload(name, case, mode, more_contenders=compiled)


COLUMNS: Columns = {"Ours channels-last": speed_up_of(OURS_CHANNELS_LAST)}
SUITE = Suite(workloads, seconds=0.5, columns=COLUMNS)
