"""The command for a borrowed card, without one."""

import os
import select
import sys

import pytest

pytest.importorskip("triton")

from bench.card import __main__ as card
from bench.card import stages
from bench.card.progress import Progress
from bench.card.stages import Setting, Stage, Step
from bench.report import Report

HANG = "import time; time.sleep(600)"


def python(code):
    return [[sys.executable, "-c", code]]


def run(folder, *arguments):
    return card.main([str(folder), *arguments, "--rehearse"])


@pytest.fixture
def make_stage(monkeypatch):
    """Adds a stage "own" with these steps, all of which a rehearsal runs."""

    def make(steps):
        monkeypatch.setitem(stages.STAGES, "own", Stage("A test's", steps, rehearsed_steps=9))

    return make


def test_the_whole_command_is_rehearsed_and_nothing_is_done_twice(tmp_path, capsys):
    assert run(tmp_path, "check", "crf", "training", "tiles") == 0, capsys.readouterr().out
    page = (tmp_path / "report.md").read_text()
    assert "Tests: 2 skipped, 1 passed." in page
    assert "levels in a graph" in Report.load(tmp_path / "cpu-crf_gpu.jsonl").results[0].seconds
    assert "training with cuda graphs" in page.lower()
    assert "(9, '16-bit'): Table(" in page
    assert len(list(tmp_path.iterdir())) == 6

    log = (tmp_path / "log.txt").read_text()
    assert run(tmp_path, "check", "crf", "training", "tiles") == 0
    assert (tmp_path / "log.txt").read_text() == log


def test_a_failure_or_a_hang_holds_up_no_other_step(tmp_path, make_stage):
    steps = [
        Step("hangs", python(HANG), seconds=0.1),
        Step("fails", python("raise SystemExit('the ``` reason')")),
        Step("absent", [["no-such-program"]]),
        Step("passes", python("pass")),
    ]
    make_stage(lambda _: steps)
    assert run(tmp_path, "own") == 1
    statuses = Progress(tmp_path).statuses("step")
    assert list(statuses.values()) == ["timed out", "failed", "skipped", "passed"]
    assert "``````\nfails: failed\n\nthe ``` reason\n``````" in (tmp_path / "report.md").read_text()


def test_a_step_leaves_no_process_behind(tmp_path, make_stage):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    child = f"[sys.executable, '-c', {HANG!r}], stdout=open({str(pipe)!r}, 'w')"
    make_stage(
        lambda _: [Step("spawns", python(f"import subprocess, sys; subprocess.Popen({child})"))]
    )
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        assert run(tmp_path, "own") == 0
        assert select.select([reader], [], [], 60)[0]  # It ends once nobody holds it open.


def test_a_stage_that_runs_out_of_time_goes_on_later(tmp_path, make_stage):
    make_stage(lambda _: [Step("slow", python(HANG)), Step("next", python("pass"))])
    assert run(tmp_path, "own", "--minutes", "0.002") == 3
    assert Progress(tmp_path).statuses("step") == {}
    make_stage(lambda _: [Step("slow", python("pass")), Step("next", python("pass"))])
    assert run(tmp_path, "own") == 0
    assert Progress(tmp_path).statuses("step") == {"slow": "passed", "next": "passed"}


def test_nothing_is_timed_after_a_failed_build(tmp_path, make_stage):
    steps = [Step("build", python("1 / 0"), is_setup=True), Step("time", python("pass"))]
    make_stage(lambda _: steps)
    assert run(tmp_path, "own") == 1
    assert Progress(tmp_path).statuses("step") == {"build": "failed"}


def test_a_test_that_hangs_is_ended_and_the_others_run(tmp_path, make_stage):
    tests = tmp_path / "test_own.py"
    tests.write_text("import time\ndef test_hang(): time.sleep(600)\ndef test_after(): pass\n")
    command = stages.pytest_command(Setting(tmp_path, tmp_path, 3), [str(tests)], "test")
    make_stage(lambda _: [Step("tests", [[*command, "-n", "1"]])])
    assert run(tmp_path, "own") == 1
    assert list(Progress(tmp_path).statuses("test").values()) == ["failed", "passed"]
    assert "in test_hang" in (tmp_path / "log.txt").read_text()


def test_another_cards_folder_is_refused(tmp_path, capsys):
    Progress(tmp_path).add(card.Outcome("machine", "NVIDIA H200"))
    with pytest.raises(SystemExit):
        run(tmp_path)
    assert "NVIDIA H200" in capsys.readouterr().err
