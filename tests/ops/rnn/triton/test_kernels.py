"""The kernels against the reference: on a card if there is one, and otherwise interpreted."""

import dataclasses
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

import fastconvlstm
from bench.convlstm.forcing import forced_route, forced_tile, list_tiles
from fastconvlstm.ops.conv.reference import PADDING_MODES
from fastconvlstm.ops.gpu import launch
from fastconvlstm.ops.rnn import op
from fastconvlstm.ops.rnn.cells import CELLS
from fastconvlstm.ops.rnn.problem import ACTIVATIONS
from fastconvlstm.ops.rnn.stepwise import Layout, base
from fastconvlstm.ops.rnn.stepwise.convolution import Convolution
from fastconvlstm.ops.rnn.triton import plans, single_step
from fastconvlstm.ops.rnn.triton.layout import TritonLayout
from tests.agreement import assert_same, with_gradients
from tests.ops.rnn.cases import Case, check_case, make_call, random_case

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SMALL = Case(steps=2, batch=2, in_channels=3, hidden_channels=2, map_size=(3, 4))
CELL = {
    "cell": "lstm",
    "stride": (),
    "steps": 1,
    "input": "frames",
    "peephole": None,
    "mask": False,
    "return_sequences": False,
    "recompute": False,
}


@pytest.fixture(autouse=True)
def _pack_weights_with_torch(monkeypatch):
    """The interpreter takes long over a program for each filter. The emulator runs those."""

    def pack_weight(self, weight, dtype, widen=False):
        added = self.widen(weight.shape[1]) - weight.shape[1] if widen else 0
        return torch.nn.functional.pad(Layout().pack_weight(weight, dtype), (0, added))

    if launch.INTERPRETED:
        monkeypatch.setattr(TritonLayout, "pack_weight", pack_weight)


def check(case=SMALL, **changes):
    """Gives the algorithms that the kernels used."""
    with fastconvlstm.explain() as routes:
        check_case(dataclasses.replace(case, **changes), "triton", DEVICE)
    algorithms = {route.algorithm for route in routes if route.backend == "triton"}
    assert algorithms, routes
    return algorithms


@pytest.mark.parametrize("seed", range(100, 104))
@pytest.mark.parametrize("cell", CELLS)
def test_random_calls(cell, seed):
    check(random_case(seed, cell=cell, steps=2, hidden_channels=1 + seed % 5, recompute=False))


@pytest.mark.parametrize("seed", range(4))
def test_float16(seed):
    sizes = {"steps": 2, "hidden_channels": 8, "kernel_size": (3, 2)}
    check(random_case(seed, dtype=torch.float16, autocast=seed % 2 == 1, **sizes))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("cell", CELLS)
def test_gate_kernels_around_torchs_convolution(cell, seed):
    dtype = (torch.float64, torch.float32)[seed % 2]
    with forced_route(fused=False):
        algorithms = check(random_case(seed, cell=cell, steps=2, hidden_channels=3, dtype=dtype))
    assert algorithms == {"cuDNN and gate kernels"}


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("cell", CELLS)
def test_ragged_edges(cell, backward):
    """Rows, channels and terms each run past a tile's edge. The emulator tries all tiles."""
    tile = next(each[1] for each in list_tiles() if each[2] == backward and each[0] == "scalar")
    case = Case(cell=cell, steps=2, batch=3, map_size=(tile.rows // 3 + 2,), kernel_size=(2,))
    with forced_tile(tile, backward):
        check(case, hidden_channels=35, h_0=False, return_sequences=False)


@pytest.mark.parametrize(("cell", "splits"), [("gru", 2), ("lstm", 8)])
def test_split_k(cell, splits):
    """Eight splits outnumber the blocks of this sum, so that some are empty."""
    tile = next(tile for kind, tile, backward in list_tiles() if backward and kind == "scalar")
    with forced_tile(tile, backward=True, splits=splits):
        algorithms = check(cell=cell, steps=3, mask=True, peephole="position")
    assert any(f"split-K {splits}" in algorithm for algorithm in algorithms)


@pytest.mark.parametrize("padding_mode", ["zeros", "reflect"])
def test_an_input_geometry(padding_mode):
    margins = {"padding_before": (1, 2), "padding_after": (0, 2), "padding_mode": padding_mode}
    check(stride=(2, 1), dilation=(1, 2), mask=True, **margins)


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


@pytest.mark.parametrize(("cell", "reverse"), [("lstm", False), ("lstm", True), ("gru", True)])
def test_spans_join_up(cell, reverse, monkeypatch):
    monkeypatch.setattr(base, "SPAN_STEPS", 2)
    check(cell=cell, steps=5, reverse=reverse, mask=True, batch_major=True, kernel_size=(1, 3))


@pytest.mark.parametrize("mask", [False, True])
def test_channels_last_maps(mask):
    check(layout="channels_last", in_channels=8, hidden_channels=8, kernel_size=(1, 2), mask=mask)


def test_maps_of_whole_vectors():
    check(map_size=(4, 18), in_channels=8, hidden_channels=8, kernel_size=(1, 1), mask=True)


@pytest.mark.parametrize("seed", range(1, 5))
def test_a_cell(seed):
    dtype = {"dtype": torch.float16, "autocast": True} if seed % 4 == 3 else {}
    algorithms = check(
        random_case(seed, **CELL, **dtype, hidden_channels=seed, layout="contiguous")
    )
    assert all(algorithm.startswith("single step") for algorithm in algorithms)


def test_a_channels_last_cell():
    algorithms = check(**CELL, layout="channels_last")
    assert all(algorithm.startswith("single step") for algorithm in algorithms)


def test_a_cell_reads_a_slice_of_a_batch_first_sequence():
    operands, options = make_call(dataclasses.replace(SMALL, **CELL), "triton", DEVICE)
    with torch.no_grad():
        sliced = torch.stack([operands.input[0] + 1, operands.input[0]], 1)[None, :, 1]
        assert single_step.find_layout(operands._replace(input=sliced), options) == "nchw"
        found = op.conv_rnn(operands._replace(input=sliced), options)
        torch.testing.assert_close(found, op.conv_rnn(operands, options), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("frozen", "expected"),
    [
        (("input", "weight_ih", "weight_hh", "h_0"), []),
        (("weight_ih", "weight_hh", "h_0"), ["maps"]),
        (("input", "weight_hh", "h_0"), ["weight"]),
        (("input", "h_0"), ["weight"]),  # One for both weights.
    ],
)
def test_only_wanted_gradients_are_computed(frozen, expected):
    with mock.patch.object(
        Convolution, "gradients", autospec=True, side_effect=Convolution.gradients
    ) as gradients:
        check(frozen=frozen)
    kinds = ["weight" if call.args[2] is None else "maps" for call in gradients.call_args_list]
    assert kinds == expected


@pytest.mark.parametrize("kind", [fastconvlstm.ConvLSTMCell, fastconvlstm.ConvGRUCell])
def test_cached_weights_follow_a_change(kind):
    cell, frame = kind(3, 2, device=DEVICE), torch.randn(1, 3, 3, 4, device=DEVICE)

    def run():
        results = []
        for _ in range(2):
            results.append(with_gradients(cell(frame, cell(frame)), cell))
            with torch.no_grad():
                cell.weight_hh.neg_()
        return results

    with fastconvlstm.backend("triton"), fastconvlstm.cached_weights():
        found = run()
    with fastconvlstm.backend("reference"):
        assert_same(found, run())


def test_turning_tf32_off_as_documented_leaves_export_working():
    layer, frames = fastconvlstm.ConvLSTM(3, 2, device=DEVICE), torch.randn(2, 1, 3, 3, 4)
    call = make_call(SMALL, "triton", DEVICE)
    for is_allowed, precision in ((True, "tf32"), (False, "ieee")):
        torch.backends.cudnn.allow_tf32 = is_allowed
        assert plans.describe_layer(*call).precision == precision
    with fastconvlstm.backend("triton"):
        program = torch.export.export(layer, (frames.to(DEVICE),))
        assert_same(program.module()(frames.to(DEVICE)), layer(frames.to(DEVICE)))


@pytest.mark.skipif(not launch.INTERPRETED, reason="a card has real bfloat16")
def test_the_interpreter_refuses_bfloat16():
    with pytest.raises(TypeError, match="interpreter gives wrong results"):
        check(dtype=torch.bfloat16)
