"""Every kernel family in every dtype, compiled: on a card, or on the emulator.

`make test-emulated` runs this file. `test_compiled.py` runs a few of its cases in `make test`.
"""

import dataclasses
from contextlib import nullcontext

import pytest
import torch

pytest.importorskip("triton")

import fastconvlstm
from bench.convlstm.forcing import forced_route, forced_tile, list_tiles
from fastconvlstm.ops.gpu import launch
from fastconvlstm.ops.rnn.triton.tiles import Tile
from tests.ops.rnn.cases import Case, check_case, evaluate, make_call

pytestmark = pytest.mark.skipif(launch.INTERPRETED, reason="needs a card or the emulator")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = {
    "bfloat16": {"dtype": torch.bfloat16},
    "autocast": {"dtype": torch.bfloat16, "autocast": True},
    "float16": {"dtype": torch.float16},
    "tf32": {},
    "float32": {},
    "float64": {"dtype": torch.float64},
}
LAYER = Case(steps=2, batch=2, in_channels=8, hidden_channels=24, map_size=(5, 8))
# Each family's changes to LAYER, what forces its route, and how that route describes itself.
FAMILIES = {
    "lstm": ({"mask": True, "peephole": "position"}, nullcontext, "implicit GEMM"),
    "gru": ({"cell": "gru", "mask": True, "gate_order": "rnz"}, nullcontext, "implicit GEMM"),
    "gru_reset_after": ({"cell": "gru_reset_after"}, nullcontext, "implicit GEMM"),
    "split-K": ({}, lambda: forced_tile(Tile(64, 16, 32, 4, 3), True, splits=2), "split-K 2"),
    "gate kernels": ({"layout": "channels_last"}, lambda: forced_route(fused=False), "cuDNN"),
    "single step": ({"steps": 1, "return_sequences": False}, nullcontext, "single step"),
    "channels-last step": (
        {"steps": 1, "return_sequences": False, "layout": "channels_last"},
        nullcontext,
        "single step",
    ),
    "odd sizes": (
        {"in_channels": 3, "hidden_channels": 5, "map_size": (3, 5), "padding_mode": "circular"},
        nullcontext,
        "implicit GEMM",
    ),
}


def relative_errors(case):
    """Of the results and gradients in TF32, by name, and the output's relative bias."""
    found = []
    for dtype, backend in ((torch.float32, "triton"), (torch.float64, "reference")):
        operands, options = make_call(dataclasses.replace(case, dtype=dtype), backend, DEVICE)
        draw = torch.Generator().manual_seed(1)
        incoming = {"h_n": torch.randn(operands.state_shape(options), generator=draw).to(DEVICE)}
        found.append(evaluate(operands, options, incoming))
    got, exact = found
    errors = {name: ((got[name] - exact[name]).norm() / exact[name].norm()).item() for name in got}
    return errors, ((got["h_n"] * exact["h_n"]).sum() / exact["h_n"].square().sum() - 1).item()


def check_in(kind, case):
    torch.backends.cudnn.allow_tf32 = kind == "tf32"
    if kind != "tf32":
        return check_case(dataclasses.replace(case, **DTYPES[kind]), "triton", DEVICE)
    # Rounding a factor to 10 bits costs up to 2^-11, and a gradient passes through several.
    errors, _ = relative_errors(case)
    assert max(errors.values()) <= 4 * 2**-11, errors


def check_family(family, kind):
    changes, forcing, algorithm = FAMILIES[family]
    with forcing(), fastconvlstm.explain() as routes:
        check_in(kind, dataclasses.replace(LAYER, **changes))
    if kind != "float64":
        assert any(algorithm in route.algorithm for route in routes), routes


@pytest.mark.parametrize("kind", DTYPES)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_and_dtype(family, kind):
    check_family(family, kind)


@pytest.mark.parametrize(("kind", "tile", "backward"), list_tiles(), ids=str)
def test_every_tile_with_ragged_edges(kind, tile, backward):
    channels = tile.columns // (1 if backward else 4) + 8
    case = Case(steps=2, in_channels=8, hidden_channels=channels, h_0=False)
    case = dataclasses.replace(case, map_size=(tile.rows // 2 + 3,), kernel_size=(3,))
    with forced_tile(tile, backward):
        check_in({"16-bit": "bfloat16", "tf32": "tf32", "scalar": "float32"}[kind], case)


def check_tf32_has_no_bias():
    """With linear activations, cutting both factors short would shrink h by about 2^-10."""
    torch.backends.cudnn.allow_tf32 = True
    case = dataclasses.replace(LAYER, activation="identity", bias=False, c_0=False)
    errors, bias = relative_errors(case)
    assert errors["h_n"] > 2**-14, "the products were not in TF32"
    assert abs(bias) < 2**-13, bias


def test_tf32_has_no_bias():
    check_tf32_has_no_bias()
