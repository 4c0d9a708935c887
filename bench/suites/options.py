"""Each option of the layer beside its plain PyTorch equivalent, on one mid-sized shape."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from bench.convlstm.case import INFERENCE, MODES, Case
from bench.convlstm.workloads import workload
from bench.registry import Settings, Suite, Workload
from bench.report import Result
from bench.tables import Columns, format_ratio, side_by_side

BASE = Case(4, 8, 16, 32, (24, 24), 3)
SMALL = Case(2, 4, 16, 32, (12, 12), 3)  # Without hardware bf16, PyTorch is very slow at it.

CONSTRUCTOR_OPTIONS: list[dict[str, Any]] = [
    {"batch_first": True},
    {"num_layers": 2},
    {"bidirectional": True},
    {"peephole": True},
    {"peephole": BASE.size},
    {"activation": "relu"},
    {"gate_activation": "hard_sigmoid"},
    {"stride": 2, "padding": 1},
    {"dilation": 2},
    {"padding": "valid"},
    {"padding_mode": "reflect"},
    {"padding_mode": "circular"},
    {"return_sequences": False},
    {"recompute": True},
]

CASES = {
    "none": BASE,
    **{
        " ".join(f"{name}={value}" for name, value in options.items()): replace(
            BASE, options=options
        )
        for options in CONSTRUCTOR_OPTIONS
    },
    **{name: replace(BASE, call_option=name) for name in ("lengths", "mask", "packed")},
    "no input": replace(BASE, in_channels=0, call_option="steps"),
    "cell": replace(BASE, interface="cell"),
    "compat": replace(BASE, interface="compat", options={"batch_first": True}),
    "5x5": replace(BASE, kernel=5),
    "7x7": replace(BASE, batch=1, kernel=7),
    "1-D": replace(BASE, size=(576,)),
    "3-D": replace(BASE, batch=2, size=(8, 8, 8)),
    # Shapes that leave most of a vector or of a tile empty.
    "1 hidden, replicate": Case(2, 4, 1, 1, (128, 128), 3, options={"padding_mode": "replicate"}),
    "2 hidden, circular": Case(2, 4, 1, 2, (128, 128), 3, options={"padding_mode": "circular"}),
    "many 1x1 maps": Case(4096, 4, 1, 1, (1, 1), 3),
    "many 2x2 maps": Case(4096, 4, 2, 2, (2, 2), 3),
    "cell, tiny map": Case(1, 10, 1, 133, (10, 6), 2, "cell"),
    "cell, tiny map, k=1": Case(1, 8, 512, 5, (3, 3), 1, "cell"),
    "autocast": replace(SMALL, autocast=torch.bfloat16),
}


def workloads(settings: Settings) -> Iterator[Workload]:
    for mode in MODES:
        for name, case in CASES.items():
            if not (mode == INFERENCE and case.options.get("recompute")):
                yield workload(name, case, mode)


def tables(results: Sequence[Result], columns: Columns) -> str:
    return side_by_side(results, lambda result: format_ratio(result.speed_up()))


SUITE = Suite(workloads, threads=(2,), seconds=0.25, tables=tables)
