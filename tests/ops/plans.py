"""Steers the C++ planner, and shows what it chose."""

import contextlib
from unittest import mock

import fastconvlstm
from fastconvlstm.ops.conv.cpu_routes import Report
from fastconvlstm.ops.extension import native

# Empty without the extension, where no test that uses them runs.
WINOGRAD_SIZES = native.conv.winograd_sizes if native else []


@contextlib.contextmanager
def reports():
    """Gives a list that collects the engine's report of each pass."""
    found, make = [], Report.of

    def keep(fields):
        found.append(make(fields))
        return found[-1]

    with fastconvlstm.explain(), mock.patch.object(Report, "of", keep):
        yield found


def force_random_plan(draw, kernel_size, stride=(1, 1, 1)):
    tile = [
        draw.choice([1, *(size[0] for size in WINOGRAD_SIZES if size[1:] == axis)])
        for axis in zip((1, 1, *kernel_size)[-3:], (1, 1, *stride)[-3:], strict=True)
    ]
    native.conv.override_plans(
        tile,
        keep_weights=draw.random() < 0.5,
        mc=draw.randint(1, 14),
        kc_blocks=draw.randint(1, 5),
        history_rows=draw.randint(1, 40),
        shards=draw.random() < 0.4,
        group=draw.randint(1, 3),
        span=draw.randint(1, 3),
    )
