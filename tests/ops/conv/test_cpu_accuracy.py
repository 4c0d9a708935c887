"""The plain convolution's accuracy guard, on values that Winograd tiles would get wrong."""

import itertools
import math

import pytest
import torch

from tests.ops.conv.cpu_cases import (
    by_engine,
    by_torch,
    check_convolution,
    draw_operands,
    same_size,
)
from tests.ops.hard_values import LOSSES, VALUES, WEIGHTS
from tests.ops.plans import reports

pytestmark = pytest.mark.filterwarnings("ignore::fastconvlstm.SlowPathWarning")

OPTIONS = same_size(3, 3)
SHAPE = (2, 16, 24, 24)


@pytest.fixture
def operands(planner):
    planner((1, 6, 8))
    return draw_operands(2, 16, 16, (24, 24), (3, 3))._replace(bias=None)


@pytest.mark.parametrize(("values", "loss"), list(itertools.product(VALUES, LOSSES)))
def test_hard_values_and_losses(values, loss, operands):
    weight = WEIGHTS["trained"](operands.weight)
    operands = operands._replace(input=VALUES[values](SHAPE), weight=weight)
    check_convolution(operands, OPTIONS, LOSSES[loss](SHAPE))


@pytest.mark.parametrize("taps", [3, 4, 5])
@pytest.mark.parametrize(("values", "loss"), list(zip(VALUES, itertools.cycle(LOSSES))))
def test_hard_values_on_strided_tiles(values, loss, taps, planner):
    planner((1, 4, 4))
    operands = draw_operands(2, 16, 16, (48, 48), (taps, taps))
    operands = operands._replace(input=VALUES[values](operands.input.shape), bias=None)
    options = same_size(taps, taps)._replace(stride=(2, 2))
    found, exact = check_convolution(operands, options, LOSSES[loss](SHAPE))
    for name in ("result", "input"):
        assert (found[name][exact[name] == 0] == 0).all(), name


@pytest.mark.parametrize("threads", [2, 4, 7])
@pytest.mark.parametrize("loss", ["one loud pixel", "weighted"])
def test_threads_share_the_tiles_that_fall_back(loss, threads, operands, planner):
    planner((1, 6, 8), mc=4, shards=False)
    torch.set_num_threads(threads)
    grad_output = LOSSES[loss](SHAPE)
    grad_output[..., 12, 17] *= 1e7
    with reports() as found:
        check_convolution(
            operands._replace(input=VALUES["fill values"](SHAPE)), OPTIONS, grad_output
        )
    assert all(sum(each.main.fallbacks) > 0 for each in found)


def test_ordinary_values_stay_on_the_largest_tile(operands):
    with reports() as found:
        check_convolution(operands._replace(input=operands.input.relu()), OPTIONS)
    assert [(each.main.tile, sum(each.main.fallbacks)) for each in found] == [((1, 6, 8), 0)] * 2


@pytest.mark.parametrize("fill", [1e3, -9999.0, 1e15])
def test_pixels_beside_a_fill_value_keep_their_own_accuracy(fill, operands):
    operands.input[..., :10] = fill
    check_convolution(operands, OPTIONS, where={"result": (..., slice(11, None))})


def test_an_outlier_is_found_among_tiny_values(operands):
    operands.input.mul_(1e-26)[..., 12, 12] *= 1e5
    check_convolution(operands, OPTIONS, where={"result": (..., slice(11))})


def test_a_tap_that_the_loss_meets_only_on_padding_gets_exactly_zero(operands):
    grad_output = torch.zeros(SHAPE)
    grad_output[..., 0, :] = torch.randn(2, 16, 24)
    found, exact = check_convolution(operands, OPTIONS, grad_output)
    assert (exact["weight"][:, :, 0] == 0).all()
    assert torch.equal(found["weight"] == 0, exact["weight"] == 0)


@pytest.mark.parametrize("pixels_in_lanes", [False, True])
def test_a_nan_that_a_stride_skips_changes_nothing(pixels_in_lanes, planner):
    planner(pixels_in_lanes=pixels_in_lanes)
    operands = draw_operands(2, 2, 4, (16, 16), (3, 3))
    options = OPTIONS._replace(stride=(2, 2), padding_before=(0, 0), padding_after=(0, 0))
    grad_output = torch.randn(options.output_shape(operands))
    clean = by_engine(operands, options, grad_output)
    operands.input[..., -1, -1] = math.nan
    torch.testing.assert_close(by_engine(operands, options, grad_output), clean, rtol=0, atol=0)


def test_zeros_give_exactly_zero(operands):
    operands.input[..., 5:, :] = 0
    found, _ = check_convolution(operands, OPTIONS)
    assert (found["result"][..., 6:, :] == 0).all()


@pytest.mark.parametrize(("stride", "tile"), [(1, (1, 6, 8)), (2, (1, 4, 4))])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_value_that_is_not_finite_reaches_only_its_window(value, stride, tile, operands, planner):
    planner(tile)
    options = OPTIONS._replace(stride=(stride, stride))
    grad_output = torch.randn(options.output_shape(operands))
    operands.input[0, 3, 10, 11] = grad_output[1, 5, 4, 9] = value
    found = by_engine(operands, options, grad_output)
    plain = by_torch(operands, options, grad_output, torch.float32)
    for name in ("result", "input"):
        torch.testing.assert_close(found[name], plain[name], rtol=0, atol=2e-4, equal_nan=True)


def test_sums_that_cancel_are_done_again_on_a_safer_tile(operands):
    input = 1000 + torch.randn(SHAPE)
    weight = operands.weight - operands.weight.mean((2, 3), keepdim=True)
    grad_output = torch.randn(SHAPE)
    grad_output -= grad_output.mean((0, 2, 3), keepdim=True)  # As behind a batch norm.
    options = OPTIONS._replace(padding_mode="replicate")
    with reports() as found:
        check_convolution(operands._replace(input=input, weight=weight), options, grad_output)
    assert [each.main.is_redone for each in found] == [True, True]
