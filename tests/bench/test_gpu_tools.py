"""The GPU benchmark and the tile sweep, with the CPU standing in for a card."""

import json
from functools import partial
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")

from bench import gpu, tune_gpu
from bench.convlstm.case import MODES, Case
from bench.registry import render
from bench.report import OURS, Report, Result
from bench.suites import convlstm_gpu
from bench.timing import time_workload
from fastconvlstm.ops.rnn.triton.tiles import Table, Tile


@pytest.fixture
def no_graphs(monkeypatch):
    monkeypatch.setattr(gpu, "capture", lambda call: call)


def cells(text, name):
    rows = [line.split("|")[1:-1] for line in text.splitlines() if line.startswith(f"| {name}")]
    return [[cell.strip() for cell in row] for row in rows]


@pytest.mark.parametrize("mode", MODES)
def test_a_workload_is_checked_timed_and_set_against_the_roofline(mode, no_graphs, monkeypatch):
    monkeypatch.setattr(gpu, "measure_ceilings", partial(gpu.measure_ceilings, side=64))
    case = Case(2, 3, 3, 8, (5, 5), 3, autocast=torch.bfloat16)
    workload = convlstm_gpu.gpu_workload("tiny", case, mode).without(lambda peer: "comp" in peer)
    result = Result("tiny", mode, 1)
    benchmark = SimpleNamespace(pedantic=lambda run, **_: run(), stats=None)
    time_workload(benchmark, workload, result, "cpu", 0.0)
    assert set(result.seconds) == {
        *(OURS, "eager", "channels-last", "hoisted", "hoisted channels-last"),
        *(f"{OURS} in a graph", "channels-last in a graph", "hoisted channels-last in a graph"),
    }
    flop_rate, byte_rate = gpu.measure_ceilings("cpu")
    assert result.floor_seconds == max(
        case.flops(mode) / flop_rate, workload.least_bytes / byte_rate
    )
    assert not torch.backends.cudnn.benchmark


def test_graphs_are_compared_only_with_what_may_use_them():
    seconds = {OURS: 2.0, "eager": 8.0, f"{OURS} in a graph": 1.0, "compiled in a graph": 3.0}
    result = Result("tiny", "training", 1, seconds=seconds, floor_seconds=0.5)
    result.first_call_seconds, result.peak_bytes = {OURS: 4.0}, {OURS: 2**30, "eager": 2**31}
    called, replayed = cells(render(Report("convlstm_gpu", "cuda", "", "", [result])), "tiny")
    assert called[1:5] == ["2,000 ms", "8,000 ms, eager", "4.00x", "25%"]
    assert called[5].endswith("(0.50)")
    assert called[6] == "4.0 s"
    assert replayed[1:] == ["1,000 ms", "3,000 ms, compiled in a graph", "3.00x", "50%"]


def test_the_sweep_keeps_the_tiles_that_serve_all_layers_best(monkeypatch):
    monkeypatch.setattr(tune_gpu, "TABLE_LENGTH", 2)
    timings = [
        {"small": 1.0, "middling": 1.5, "large": 4.0},
        {"small": 4.0, "middling": 1.5, "large": 1.0, "too large": 0.1},
    ]
    assert tune_gpu.choose_tiles(timings) == ("small", "large")


def test_a_saved_sweep_gives_an_entry_for_the_tables(tmp_path):
    wide, narrow = Tile(64, 128, 32, 4, 3), Tile(64, 16, 32, 4, 3)
    sweeps = [
        tune_gpu.Sweep(9, "tf32", "tiny", False, 128, [(narrow, 1.0)], {"Best": "outdated"}),
        tune_gpu.Sweep(9, "tf32", "tiny", False, 128, [(wide, 1.0)], {"Best": "1 us"}),
        tune_gpu.Sweep(9, "tf32", "tiny", True, 128, [(narrow, 1.0)], {"Best": "2 us"}),
    ]
    path = tmp_path / "sweeps"
    path.write_text("".join(json.dumps(each) + "\n" for each in sweeps))
    text = tune_gpu.render(tune_gpu.load(path))
    assert cells(text, "tiny") == [["tiny", "1 us"], ["tiny", "2 us"]]
    assert text.endswith(f"`(9, 'tf32'): {Table(128, (wide,), (narrow,))},`")
