from dataclasses import replace

import pytest

from bench.convlstm import values
from bench.convlstm.case import MODES, Case
from bench.convlstm.workloads import strongest_peers, workload
from bench.registry import INFERENCE
from bench.report import OURS
from bench.suites import convgru, options
from bench.suites.values import CASES as REAL_VALUES
from tests.bench.peers import check_peers

CASES = options.CASES | {f"GRU {name}": case for name, case in convgru.CASES.items()} | REAL_VALUES


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", CASES)
def test_every_plain_loop_computes_what_we_do(name, mode, monkeypatch):
    monkeypatch.setattr(values, "TRAINING_STEPS", 2)
    case = CASES[name]
    case = replace(case, batch=2, steps=3, in_channels=min(case.in_channels, 2), hidden_channels=3)
    if "peephole" not in case.options:  # Its weights may have the map's size.
        case = replace(case, size=tuple(min(side, 12) for side in case.size))
    check_peers(workload(name, case, mode))


@pytest.mark.parametrize("interface", ["layer", "cell"])
@pytest.mark.parametrize("runtime", ["ONNX Runtime", "OpenVINO", "ncnn"])
def test_the_other_runtimes_compute_what_we_do(runtime, interface):
    case = Case(2, 3, 2, 8, (5, 6), 3, interface)
    every_peer = workload("tiny", case, INFERENCE, strongest_peers(case, INFERENCE))
    pair = {name: every_peer.contenders[name] for name in (OURS, runtime)}
    check_peers(replace(every_peer, contenders=pair, tolerance=1e-5))


def test_the_real_values_are_as_hard_as_their_names_say():
    frames = {name: case.frames() for name, case in REAL_VALUES.items()}
    assert frames["raw counts"].max() == 10_000
    assert (frames["rain"] == 0).float().mean() > 0.8
    assert frames["rain"].max() > 100
    assert (frames["no-data border"][..., 0, 0] == -9999).all()
    assert frames["one NaN"].isnan().sum() == 1
