import subprocess
import sys
from functools import partial

import pytest
import torch

from bench.memory import measure_memory
from bench.publish import CHART, publish
from bench.registry import Settings, Workload, load_suite, render, suite_names
from bench.report import OURS, ROOT, Report, Result
from bench.timing import check_agreement


def result(name, seconds, **fields):
    return Result(name, "inference", 1, seconds={OURS: 1.0, **seconds}, **fields)


REPORT = Report(
    "convlstm",
    "cpu",
    "python -m bench convlstm",
    "Abacus (1 cores, baseline), Linux",
    [
        result("first", {"eager": 3.0, "compiled": 2.0, "OpenVINO": 1.0}, flops=5e9),
        result("second", {"eager": 8.0, "compiled": 9.0, "OpenVINO": 9.0}),
        result("pointwise", {"eager": 0.5}, in_mean=False),
    ],
)


def test_ratios_are_against_the_fastest_peer_and_the_mean_is_geometric():
    lines = [line for line in render(REPORT).splitlines() if line.startswith("|")]
    first, second, _, mean = (
        [cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:]
    )
    assert first[3:] == ["5", "2,000 ms, compiled", "2.00x", "1,000 ms, OpenVINO", "1.00x"]
    assert second[4:] == ["8,000 ms, eager", "8.00x", "8,000 ms, eager", "8.00x"]
    assert [cell for cell in mean if cell][1:] == ["without pointwise", "**4.00x**", "**2.83x**"]


@pytest.mark.parametrize("wrong", [[1.0, 2.01], [1.0, torch.nan], [[1.0, 2.0]]])
def test_a_wrong_result_is_refused(wrong):
    expected = [torch.tensor([1.0, 2.0])]
    check_agreement([expected[0] + 1e-5], expected, 1e-4, OURS, "eager")
    with pytest.raises(AssertionError, match="result 0 of fastconvlstm"):
        check_agreement([torch.tensor(wrong)], expected, 1e-4, OURS, "eager")


def test_publishing_fills_the_slots_and_repeats_exactly(tmp_path):
    REPORT.save(tmp_path / "run")
    page = tmp_path / "docs" / "page.md"
    page.parent.mkdir()
    slot = "<!-- bench cpu-{} -->\nold\n<!-- /bench -->\n"
    page.write_text("before\n" + slot.format("convlstm") + "between\n" + slot.format("memory"))
    publish([tmp_path / "run"], tmp_path)
    text, chart = page.read_text(), (tmp_path / CHART).read_text()
    before, after = text.split("between")
    assert render(REPORT) in before
    assert "Not measured" in after
    assert "old" not in text
    assert "8.0x" in chart
    publish([], tmp_path)
    assert (page.read_text(), (tmp_path / CHART).read_text()) == (text, chart)


@pytest.mark.parametrize("name", suite_names())
def test_every_workload_has_ours_a_peer_and_a_name_of_its_own(name):
    suite = load_suite(name)
    workloads = list(suite.workloads(Settings(device=suite.devices[0])))
    assert len({(workload.name, workload.mode) for workload in workloads}) == len(workloads) > 0
    assert all(set(workload.contenders) > {OURS} for workload in workloads)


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
    (path,) = tmp_path.glob("*/cpu-sweep.json")
    report = Report.load(path)
    assert sorted(report.command.split()[3:]) == sorted(words.split())
    assert [len(result.seconds) for result in report.results] == [3, 3, 3]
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
