import re
import subprocess
import sys
import time
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from bench import timing
from bench.memory import measure_memory
from bench.publish import CHART, publish
from bench.registry import (
    LeftOutError,
    Settings,
    Workload,
    left_out,
    load_suite,
    render,
    suite_names,
)
from bench.report import OURS, ROOT, Report, Result
from bench.timing import check_agreement, time_workload


def result(name, seconds, **fields):
    return Result(name, "inference", 1, seconds={OURS: 1.0, **seconds}, **fields)


REPORT = Report(
    "convlstm",
    "cpu",
    "python -m bench convlstm",
    "Abacus (1 cores, baseline), Linux",
    [
        result("paper", {"eager": 3.0, "compiled": 2.0, "OpenVINO": 1.0}),
        result("radar", {"eager": 8.0, "compiled": 9.0, "OpenVINO": 9.0}),
        result("pointwise", {"eager": 0.125}, left_out={"ncnn": "ncnn is not installed"}),
    ],
)


def test_ratios_are_against_the_fastest_peer_and_the_mean_is_geometric():
    text = render(REPORT)
    lines = [line for line in text.splitlines() if line.startswith("|")]
    paper, radar, _, *means = (
        [cell.strip() for cell in line.split("|") if cell.strip()] for line in lines[2:]
    )
    assert paper[2:] == ["1,000 ms, OpenVINO", "1.00x"]
    assert radar[2:] == ["8,000 ms, eager", "8.00x"]
    assert dict(means) == {
        "**Mean**": "**1.00x**",
        "Mean, k >= 3": "**2.83x**",
        "Mean, PyTorch peers only": "**1.26x**",
    }
    assert "`ncnn` is left out of pointwise: ncnn is not installed." in text


def test_a_saved_report_has_a_line_for_each_result(tmp_path):
    REPORT.save(tmp_path)
    (path,) = tmp_path.iterdir()
    assert len(path.read_text().splitlines()) == 1 + len(REPORT.results)
    assert Report.load(path) == REPORT


def measure(contenders, **fields):
    """Times a workload with a stand-in for pytest-benchmark's fixture."""

    def pedantic(run, teardown, rounds, iterations):
        for _ in range(rounds):
            run()
            teardown()

    measured = Result("tiny", "inference", 1)
    workload = Workload("tiny", "inference", contenders, **fields)
    time_workload(SimpleNamespace(pedantic=pedantic, stats=None), workload, measured, "cpu", 0.0)
    return measured


def giving(value):
    return lambda: lambda: [torch.tensor(value)]


def test_a_peer_that_is_absent_or_wrong_is_left_out_with_the_reason():
    peers = {"eager": giving(1.0), "wrong": giving(2.0), "slow": left_out("it takes hours")}
    peers["absent"] = lambda: __import__("no_such_peer")
    measured = measure({OURS: giving(1.0), **peers}, baselines={"noise": giving(3.0)})
    assert (set(measured.seconds), set(measured.baseline_seconds)) == ({OURS, "eager"}, {"noise"})
    assert measured.left_out == {
        "wrong": "its results are wrong",
        "slow": "it takes hours",
        "absent": "no_such_peer is not installed",
    }


def test_ours_gets_no_time_if_it_is_wrong_or_no_peer_can_check_it():
    with pytest.raises(AssertionError, match="result 0 of fastconvlstm"):
        measure({OURS: giving(2.0), "eager": giving(1.0)})
    with pytest.raises(AssertionError, match="result 0 of fastconvlstm in a graph"):
        measure({OURS: giving(1.0), "eager": giving(1.0), f"{OURS} in a graph": giving(2.0)})
    with pytest.raises(LeftOutError, match="no peer"):
        measure({OURS: giving(1.0), "eager": left_out("it takes hours")})


def test_a_peer_far_behind_gets_one_look_but_compiling_is_not_held_against_one(monkeypatch):
    now = [0.0]
    clock = SimpleNamespace(perf_counter=lambda: now[0], process_time=lambda: 0, sleep=time.sleep)
    monkeypatch.setattr(timing, "time", clock)

    def taking(*seconds):
        """A contender with one call for each of `seconds`, which raises if called once more."""
        remaining = list(seconds)

        def call():
            now[0] += remaining.pop(0)
            return []

        return lambda: call

    peers = {"eager": taking(8), "compiled": taking(64, 4, 3, 3), "ncnn": taking(5)}
    measured = measure({OURS: taking(1, 1, 1), **peers})
    assert measured.seconds == {OURS: 1, "eager": 8, "compiled": 3, "ncnn": 5}


@pytest.mark.parametrize("wrong", [[1.0, 2.01], [1.0, torch.nan], [[1.0, 2.0]]])
def test_a_wrong_result_is_refused(wrong):
    expected = [torch.tensor([1.0, 2.0])]
    check_agreement([expected[0] + 1e-5], expected, 1e-4, OURS, "eager")
    with pytest.raises(AssertionError, match="result 0 of fastconvlstm"):
        check_agreement([torch.tensor(wrong)], expected, 1e-4, OURS, "eager")


def test_nan_is_accepted_only_where_it_is_expected():
    expected = [torch.tensor([1.0, torch.nan])]
    check = partial(check_agreement, expected=expected, tolerance=1e-4, name=OURS, peer="eager")
    check(expected, has_nan=True)
    for wrong, has_nan in (([1.0, torch.nan], False), ([1.0, 2.0], True), ([torch.nan] * 2, True)):
        with pytest.raises(AssertionError):
            check([torch.tensor(wrong)], has_nan=has_nan)


def test_publishing_fills_the_slots_and_repeats_exactly(tmp_path):
    page = tmp_path / "docs" / "page.md"
    page.parent.mkdir()
    slot = "<!-- bench cpu-{} -->\nold\n<!-- /bench -->\n"
    page.write_text("before\n" + slot.format("convlstm") + "between\n" + slot.format("memory"))
    readme = tmp_path / "README.md"
    readme.write_text("<!-- bench headline -->\n<!-- /bench -->\n")
    publish([REPORT], tmp_path)
    assert "on Abacus (1 cores, baseline) | 1 thread |" in readme.read_text()
    assert re.search(r"ConvLSTM: inference +\| 1.00x", readme.read_text())
    text, chart = page.read_text(), (tmp_path / CHART).read_text()
    before, after = text.split("between")
    assert render(REPORT) in before
    assert "Not measured" in after
    assert "old" not in text
    assert "8.0x" in chart
    publish([], tmp_path)
    assert (page.read_text(), (tmp_path / CHART).read_text()) == (text, chart)


@pytest.mark.parametrize("name", suite_names())
def test_every_workload_has_ours_and_a_name_of_its_own(name):
    suite = load_suite(name)
    workloads = list(suite.workloads(Settings(device=suite.devices[0])))
    assert len({(workload.name, workload.mode) for workload in workloads}) == len(workloads) > 0
    assert all(OURS in workload.contenders for workload in workloads)


@pytest.mark.parametrize(
    "name", [name for name in suite_names() if "cpu" in load_suite(name).devices]
)
def test_every_suite_lays_out_its_results_and_has_a_place_in_the_docs(name):
    results = [
        Result(
            *(workload.name, workload.mode, threads, workload.shape),
            seconds={each: 1 / threads if each == OURS else 7.0 for each in workload.contenders},
            baseline_seconds=dict.fromkeys(workload.baselines, 0.5),
            peak_bytes=dict.fromkeys(workload.contenders, 2**20),
        )
        for threads in (1, 2)
        for workload in load_suite(name).workloads(Settings(count=10))
    ]
    assert re.search(r"\dx|MiB", render(Report(name, "cpu", "", "", results)))
    assert f"<!-- bench cpu-{name} -->" in (ROOT / "docs/benchmarks.md").read_text("utf-8")


def test_a_seed_fixes_the_sweep_and_the_cap_holds():
    def draw(seed):
        workloads = load_suite("sweep").workloads(Settings(seed=seed, count=30, max_gflop=0.5))
        return [(workload.name, workload.shape, workload.flops) for workload in workloads]

    assert draw(1) == draw(1) != draw(2)
    assert max(flops for *_, flops in draw(1)) <= 0.5e9


def test_a_kind_that_cannot_fit_under_the_cap_is_left_out():
    workloads = load_suite("model_sweep").workloads(Settings(count=3, max_gflop=0.01))
    kinds = {workload.name.split("-")[1] for workload in workloads}
    assert "frozen" in kinds
    assert "video" not in kinds


def test_the_command_prints_and_saves_a_report(tmp_path):
    words = "sweep --count 3 --max-gflop 0.5 --threads 1 --seconds 0.0"
    command = [sys.executable, "-m", "bench", *words.split(), "--output", tmp_path]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    (path,) = tmp_path.glob("*/cpu-sweep.jsonl")
    report = Report.load(path)
    assert sorted(report.command.split()[3:]) == sorted(words.split())
    assert [len(result.seconds) for result in report.results] == [5, 5, 5]
    assert torch.__version__ in report.machine
    assert render(report) in run.stdout


def build_hog(mebibytes):
    weights = torch.ones(2**24)
    return lambda: [torch.ones(mebibytes * 2**18).mean() * weights[0]]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_counts_what_a_call_frees_again_but_not_its_inputs():
    hogs = {OURS: partial(build_hog, 32), "eager": partial(build_hog, 128)}
    peaks = measure_memory(Workload("hog", "inference", hogs))
    assert peaks == pytest.approx({OURS: 32 * 2**20, "eager": 128 * 2**20}, abs=4 * 2**20)
