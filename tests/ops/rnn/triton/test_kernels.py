"""The kernels against the reference: on a card if there is one, and otherwise interpreted."""

import dataclasses
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

from bench.convlstm.forcing import forced_route, forced_tile, list_tiles
from fastconvlstm.ops.rnn import op, stepwise
from fastconvlstm.ops.rnn.problem import ACTIVATIONS, PADDING_MODES
from fastconvlstm.ops.rnn.triton import launch, plans, single_step, transpose
from fastconvlstm.ops.rnn.triton.tiles import Tile
from tests.ops.rnn.cases import Case, check_case, make_call, random_case

DEVICE = "cpu" if launch.INTERPRETED else "cuda"
SMALL = Case(steps=2, batch=2, in_channels=3, hidden_channels=2, map_size=(3, 4))
CELL = {
    "steps": 1,
    "input": "frames",
    "peephole": None,
    "mask": False,
    "return_sequences": False,
    "recompute": False,
}

# NumPy's, in the interpreter, where a saturated gate overflows on its way to 0 or 1.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def check(case=SMALL, **changes):
    check_case(dataclasses.replace(case, **changes), "triton", DEVICE)


@pytest.mark.parametrize("seed", range(100, 108))
def test_random_calls(seed):
    check(random_case(seed, steps=2, hidden_channels=1 + seed % 5, recompute=False))


@pytest.mark.parametrize("seed", range(4))
def test_float16(seed):
    sizes = {"steps": 2, "hidden_channels": 8, "kernel_size": (3, 2)}
    check(random_case(seed, dtype=torch.float16, autocast=seed % 2 == 1, **sizes))


@pytest.mark.parametrize("seed", range(4))
def test_gate_kernels_around_torchs_convolution(seed):
    dtype = (torch.float64, torch.float32)[seed % 2]
    with forced_route(fused=False):
        check(random_case(seed, steps=2, hidden_channels=3, dtype=dtype))


@pytest.mark.parametrize(
    ("tile", "backward"), list(dict.fromkeys(each[1:] for each in list_tiles())), ids=str
)
def test_every_tile_with_ragged_edges(tile, backward, monkeypatch):
    """Rows, channels and terms each run past a tile's edge."""
    if launch.INTERPRETED:  # Torch does all that is not under test, far sooner.
        monkeypatch.setattr(transpose, "_needs_transposing", lambda *_: False)
        monkeypatch.setattr(plans, "is_fused", lambda *_, **chosen: chosen["backward"] == backward)
        wide_tile = Tile(256, 256, 0, 4, 1)
        monkeypatch.setattr(
            plans, "plan_gates", lambda layer, _=1: plans._plan(layer, wide_tile, "ieee")
        )
    case = Case(steps=2, batch=3, map_size=(tile.rows // 3 + 2,), kernel_size=(2,), c_0=False)
    case = dataclasses.replace(case, return_sequences=False)
    with forced_tile(tile, backward):
        check(case, hidden_channels=tile.channels + 3, h_0=False, dtype=torch.float16)


@pytest.mark.parametrize("shares", [1, 2, 8])
def test_shared_sums(shares):
    """Eight shares outnumber the blocks of this sum, so that some are empty."""
    tile = next(tile for kind, tile, backward in list_tiles() if backward and kind == "scalar")
    with forced_tile(tile, backward=True, shares=shares):
        check(steps=3, mask=True, peephole="position")


@pytest.mark.parametrize("padding_mode", PADDING_MODES)
@pytest.mark.parametrize(
    ("map_size", "kernel_size"), [((3, 4), (5, 4)), ((2, 3, 2), (3, 2, 3))], ids=["2d", "3d"]
)
def test_padding_as_wide_as_the_map_allows(padding_mode, map_size, kernel_size):
    check(map_size=map_size, kernel_size=kernel_size, padding_mode=padding_mode)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(activation, dtype):
    check(activation=activation, gate_activation=activation, kernel_size=(1, 1), dtype=dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_tanh_is_accurate_from_tiny_to_saturated(dtype):
    """With the input gate open and no old state, c_n is the tanh of the candidate's sum."""
    sums = torch.logspace(-20, 20, 800, dtype=dtype, device=DEVICE)
    sums = torch.cat([sums, -sums])
    case = Case(steps=1, batch=1, hidden_channels=1, map_size=(1600,), kernel_size=(1,))
    case = dataclasses.replace(case, input="convolved", bias=False, h_0=False, c_0=False)
    operands, options = make_call(dataclasses.replace(case, dtype=dtype), "triton", DEVICE)
    with torch.no_grad():
        operands.input.fill_(1e4)[0, 0, 2] = sums
        c_n = op.conv_rnn(operands, options).c_n
    rtol = 2e-6 if dtype == torch.float32 else 5e-14
    torch.testing.assert_close(c_n[0, 0], sums.tanh(), rtol=rtol, atol=0)


def test_many_input_channels_are_hoisted():
    with mock.patch.object(torch, "convolution", wraps=torch.convolution) as convolution:
        check(in_channels=120, steps=3, mask=True)
    assert convolution.call_count == 2  # Once with autograd and once without.


@pytest.mark.parametrize("reverse", [False, True])
def test_runs_of_steps_join_up(reverse, monkeypatch):
    monkeypatch.setattr(stepwise, "RUN_STEPS", 2)
    check(steps=5, reverse=reverse, mask=True, batch_major=True, kernel_size=(1, 3))


def test_maps_of_whole_vectors():
    check(map_size=(4, 18), in_channels=8, hidden_channels=8, kernel_size=(1, 1), mask=True)


@pytest.mark.parametrize("seed", range(8))
def test_a_cell(seed):
    dtype = {"dtype": torch.float16, "autocast": True} if seed % 4 == 3 else {}
    with mock.patch.object(single_step, "forward", wraps=single_step.forward) as forward:
        check(random_case(seed, **CELL, **dtype, layout="contiguous"))
    assert forward.call_count == 2


def test_a_cell_reads_a_slice_of_a_batch_first_sequence():
    operands, options = make_call(dataclasses.replace(SMALL, **CELL), "triton", DEVICE)
    with torch.no_grad():
        sliced = torch.stack([operands.input[0] + 1, operands.input[0]], 1)[None, :, 1]
        assert single_step.serves(operands._replace(input=sliced), options)
        found = op.conv_rnn(operands._replace(input=sliced), options)
        torch.testing.assert_close(found, op.conv_rnn(operands, options), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("frozen", "expected"),
    [
        (("input", "weight_ih", "weight_hh", "h_0"), []),
        (("weight_ih", "weight_hh", "h_0"), [(True, False)]),
        (("input", "weight_hh", "h_0"), [(False, True)]),
    ],
)
def test_unwanted_gradients_are_not_computed(frozen, expected):
    convolution = stepwise.PackedConvolution
    with mock.patch.object(
        convolution, "gradients", autospec=True, side_effect=convolution.gradients
    ) as gradients:
        check(frozen=frozen)
    assert [call.args[3:] for call in gradients.call_args_list] == expected


@pytest.mark.skipif(not launch.INTERPRETED, reason="a card has real bfloat16")
def test_the_interpreter_refuses_bfloat16():
    with pytest.raises(TypeError, match="interpreter gives wrong results"):
        check(dtype=torch.bfloat16)
