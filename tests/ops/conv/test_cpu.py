"""Every algorithm of the C++ convolution engine on its own, on every instruction set."""

import random

import pytest
import torch

from fastconvlstm.ops.conv.reference import PADDING_MODES
from tests.ops.conv.cpu_cases import check_convolution, draw_operands, same_size
from tests.ops.plans import WINOGRAD_SIZES, force_random_plan, reports


@pytest.mark.usefixtures("each_target")
@pytest.mark.parametrize("keep_weights", [False, True])
@pytest.mark.parametrize(
    ("outputs", "taps", "stride"), [(1, 1, 1), (1, 3, 1), (1, 6, 1), (1, 6, 2), *WINOGRAD_SIZES]
)
def test_each_algorithm(outputs, taps, stride, keep_weights, planner):
    # Ten points on both axes would be too inaccurate, so no plan has them.
    tile = (1, outputs - 2 if outputs + taps - 1 == 10 else outputs, outputs)
    planner(tile, keep_weights)
    operands = draw_operands(2, 19, 42, (7 * stride, 11 * stride), (taps, taps))
    with reports() as found:
        check_convolution(operands, same_size(taps, taps)._replace(stride=(stride, stride)))
    assert [report.main.tile for report in found] == [tile, tile]


def random_call(draw, channels):
    axes = draw.choice((1, 2, 2, 2, 3))
    kernel_size = draw.choices((1, 2, 3, 3) if axes == 3 else (1, 2, 3, 3, 3, 4, 5, 7), k=axes)
    dilation = tuple(draw.choices((1, 1, 2, 3), k=axes))
    reaches = [(size - 1) * step for size, step in zip(kernel_size, dilation, strict=True)]
    before, after = (tuple(draw.randint(0, reach + 1) for reach in reaches) for _ in range(2))
    options = same_size(*kernel_size)._replace(
        stride=tuple(draw.choices((1, 1, 1, 2, 2, 3), k=axes)),
        dilation=dilation,
        padding_before=before,
        padding_after=after,
        padding_mode=draw.choice(("zeros",) * 2 + PADDING_MODES),
    )
    wraps = options.padding_mode in ("reflect", "circular")
    map_size = [
        max(reach - first - last, wraps * max(first, last)) + draw.randint(1, 18 // axes)
        for reach, first, last in zip(reaches, before, after, strict=True)
    ]
    sizes = draw.choice((1, 2, 5)), draw.choice(channels), draw.choice(channels)
    operands = draw_operands(*sizes, map_size, kernel_size)
    if draw.random() < 0.3:
        operands = operands._replace(
            input=operands.input.movedim(1, -1).contiguous().movedim(-1, 1)
        )
    return operands, options


@pytest.mark.usefixtures("each_target", "planner")
@pytest.mark.parametrize("seed", range(50))
def test_random_geometries_on_random_plans(seed):
    draw = random.Random(seed)
    operands, options = random_call(draw, (1, 3, 16, 35, 70))
    force_random_plan(draw, operands.weight.shape[2:], options.stride)
    torch.set_num_threads(draw.choice((1, 1, 2, 5)))
    check_convolution(operands, options, frozen=draw.sample(operands._fields, draw.randint(0, 2)))


@pytest.mark.usefixtures("each_target")
@pytest.mark.parametrize("seed", range(30))
def test_random_geometries_with_pixels_in_lanes(seed, planner):
    draw = random.Random(seed)
    operands, options = random_call(draw, (1, 3, 20))
    planner(pixels_in_lanes=True, shards=seed % 2 == 0)
    torch.set_num_threads(draw.choice((1, 1, 2, 5)))
    check_convolution(operands, options, frozen=draw.sample(operands._fields, draw.randint(0, 2)))
