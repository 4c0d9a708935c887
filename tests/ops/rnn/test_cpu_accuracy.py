"""Values on which a fixed Winograd tile, or a cache of transformed weights, would be wrong."""

import math

import pytest
import torch

from fastconvlstm import ConvLSTM, ConvLSTMCell, SlowPathWarning, backend, explain
from fastconvlstm.ops.rnn import op
from tests.ops.plans import reports
from tests.ops.rnn.cases import Case, check_against_reference, make_call

LARGE_MAP = {"batch": 2, "in_channels": 8, "hidden_channels": 16, "map_size": (24, 24)}


def report_of(operands, options):
    with reports() as found, torch.no_grad():
        op.conv_rnn(operands, options)
    return found[0]


def outputs_per_tile(operands, options):
    return math.prod(report_of(operands, options).main.tile)


@pytest.mark.parametrize("kernel", [3, 5])
def test_ordinary_values_get_a_large_tile(kernel):
    operands, options = make_call(Case(kernel_size=(kernel, kernel), **LARGE_MAP), "cpu")
    assert outputs_per_tile(operands, options) >= 16
    check_against_reference(operands, options)


@pytest.mark.usefixtures("each_cpu_schedule")
@pytest.mark.parametrize("kernel", [3, 5])
@pytest.mark.parametrize("step", [0, 3])
@pytest.mark.parametrize("value", [30.0, 255.0, -9999.0, 65535.0, 1e20])
def test_a_no_data_value_does_not_leak_across_a_tile(value, step, kernel):
    operands, options = make_call(Case(kernel_size=(kernel, kernel), **LARGE_MAP), "cpu")
    # Taps of one sign, since a huge sum that happens to cancel is noise in any float32 algorithm.
    taps = operands.weight_ih.data[:, 0]
    taps.copy_(taps.abs() * taps[:, :1, :1].sign())
    operands.input.data[step, 0, 0, 3:8, 4:9] = value
    check_against_reference(operands, options)


@pytest.mark.usefixtures("each_cpu_schedule")
@pytest.mark.parametrize("value", [math.inf, math.nan, 3e38])
@pytest.mark.parametrize("name", ["input", "h_0"])
def test_an_extreme_value_reaches_only_its_receptive_field(name, value):
    operands, options = make_call(Case(steps=2, **LARGE_MAP), "cpu")
    clean = op.conv_rnn(operands, options).output
    getattr(operands, name).data[..., 0, 0, 0, 0] = value
    spoilt = op.conv_rnn(operands, options).output
    torch.testing.assert_close(spoilt[..., 3:, :], clean[..., 3:, :], rtol=0, atol=2e-4)
    torch.testing.assert_close(spoilt[..., 3:], clean[..., 3:], rtol=0, atol=2e-4)
    torch.testing.assert_close(spoilt[:, 1], clean[:, 1], rtol=0, atol=2e-4)


def test_huge_values_under_zero_weights_change_nothing():
    operands, options = make_call(Case(**LARGE_MAP), "cpu")
    operands.weight_ih.data.zero_()
    clean = op.conv_rnn(operands, options).output
    operands.input.data[..., 5:9, 5:9] = 3e38
    torch.testing.assert_close(op.conv_rnn(operands, options).output, clean, rtol=0, atol=2e-4)


def test_a_hidden_state_that_grows_without_bound_spoils_no_neighbour():
    operands, options = make_call(Case(activation="identity", **LARGE_MAP), "cpu")
    operands.c_0.data[0, :, 3:8, 4:9] = 1e4
    output = op.conv_rnn(operands, options).output
    exact_options = options._replace(backend="reference", dtype=torch.float64)
    exact = op.conv_rnn(operands, exact_options).output
    torch.testing.assert_close(output[..., 12:, :].double(), exact[..., 12:, :], rtol=0, atol=2e-4)


def test_strong_recurrent_weights_get_a_smaller_tile():
    operands, options = make_call(Case(steps=20, **LARGE_MAP), "cpu")
    ordinary = outputs_per_tile(operands, options)
    operands.weight_hh.data.mul_(4)
    assert outputs_per_tile(operands, options) < ordinary
    check_against_reference(operands, options)


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_raw_counts_in_a_few_channels_cost_little_by_the_model(cell):
    case = Case(cell=cell, **LARGE_MAP | {"in_channels": 3, "hidden_channels": 48})
    operands, options = make_call(case, "cpu")
    operands.input.data.uniform_(0, 10_000)
    assert 1 < report_of(operands, options).slowdown() < 1.5


@pytest.mark.parametrize(("value", "most_tiles"), [(65535.0, 4), (math.nan, 0)])
def test_one_bad_pixel_leaves_the_other_tiles_alone(value, most_tiles):
    operands, options = make_call(Case(**LARGE_MAP), "cpu")
    ordinary = report_of(operands, options).main
    operands.input.data[1, 0, 0, 12, 12] = value
    main = report_of(operands, options).main
    assert main.tile == ordinary.tile
    assert min(most_tiles, 1) <= sum(main.fallbacks) <= most_tiles


def test_a_call_moves_to_a_smaller_tile_again_as_its_values_grow():
    case = Case(steps=24, batch=4, in_channels=64, hidden_channels=32, map_size=(14, 14))
    operands, options = make_call(case, "cpu")
    operands.input.data.mul_(torch.logspace(0.5, 2.5, 24).view(-1, 1, 1, 1, 1))
    report = report_of(operands, options)
    assert all(sum(each.fallbacks) < each.tiles / 8 for each in report.convolutions())


def test_a_call_that_loses_most_of_its_speed_says_why_once():
    layer, frames = ConvLSTM(64, 16), torch.randn(3, 2, 64, 24, 24)
    frames[..., ::6, ::6] = 1e6
    with pytest.warns(SlowPathWarning, match="the input has values too large") as warned:
        layer(frames), layer(frames)
    assert len(warned) == 1
    with explain() as routes:
        layer(frames)
    assert "the input has values too large" in routes[0].fallback


@pytest.mark.usefixtures("each_cpu_schedule")
def test_an_infinite_input_saturates_the_gates_whatever_the_channels():
    operands, options = make_call(Case(**LARGE_MAP | {"hidden_channels": 13}), "cpu")
    operands.input.data[0, 0, 0, 5, 5] = math.inf
    expected = op.conv_rnn(operands, options._replace(backend="reference")).output
    torch.testing.assert_close(op.conv_rnn(operands, options).output, expected, rtol=0, atol=2e-4)


def test_tiny_values_keep_their_relative_accuracy():
    operands, options = make_call(Case(bias=False, h_0=False, c_0=False, **LARGE_MAP), "cpu")
    operands.input.data.mul_(1e-12)
    check_against_reference(operands, options)


def test_the_callers_denormal_numbers_survive_a_call():
    op.conv_rnn(*make_call(Case(), "cpu"))
    assert (torch.tensor(1e-38) / 16).item() > 0


def change_through_data(cell):
    cell.weight_hh.data.mul_(-2)
    cell.weight_ih.data[-1, -1, -1, -1] = 5


def change_by_fused_optimiser(cell):
    for parameter in cell.parameters():
        parameter.grad = torch.randn_like(parameter)
    torch.optim.Adam(cell.parameters(), lr=0.05, fused=True).step()


@pytest.mark.parametrize("change", [change_through_data, change_by_fused_optimiser])
@torch.no_grad()
def test_a_cell_sees_changes_that_leave_the_version_counter_alone(change):
    cell, frame = ConvLSTMCell(8, 16), torch.randn(2, 8, 24, 24)
    state = cell(frame)
    before = cell(frame, state)
    change(cell)
    after = cell(frame, state)
    with backend("reference"):
        torch.testing.assert_close(after, cell(frame, state), rtol=0, atol=2e-4)
    assert (after[0] - before[0]).abs().max() > 0.01
