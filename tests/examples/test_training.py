"""What the two training scripts share, tried through them."""

import contextlib
import io
import itertools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import train_events
import train_interactions
from filelock import FileLock

from tests.data.samples import ecat_text
from tests.examples import runs
from tests.examples.runs import checkpoint_in, losses_in, metrics_of, run_events, run_video
from training import loop
from training.command_line import UsageError, run_script


class Killed(BaseException):
    pass


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_batches_cover_each_epoch_once():
    drawn = torch.cat([loop.batch_indices(10, 4, seed=0, step=step) for step in range(5)])
    first, second = drawn.view(2, 10).tolist()
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second
    assert len(loop.batch_indices(3, 8, seed=0, step=1)) == 8


@pytest.mark.parametrize(("run", "data"), [(run_events, "captures"), (run_video, "clip_folder")])
def test_a_run_killed_while_it_saves_resumes_exactly(
    run, data, tmp_path, monkeypatch, request, capsys
):
    data = request.getfixturevalue(data)
    run(data, tmp_path / "whole")
    save, calls = torch.save, itertools.count(1)

    def die_in_the_third_checkpoint(content, file):
        if isinstance(content, dict) and "training" in content and next(calls) == 3:
            file.write(b"half a checkpoint")
            raise Killed
        save(content, file)

    with monkeypatch.context() as patch:
        patch.setattr(loop, "CHECKPOINT_SECONDS", -1)
        patch.setattr(torch, "save", die_in_the_third_checkpoint)
        with pytest.raises(Killed):
            run(data, tmp_path / "killed")
    run(data, tmp_path / "killed")
    assert "after step 2." in capsys.readouterr().out
    whole, resumed = (checkpoint_in(tmp_path / name)["weights"] for name in ("whole", "killed"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def test_a_run_is_never_overwritten(captures, tmp_path):
    out = tmp_path / "run"
    run_events(captures, out)
    before = contents(out)
    run_events(captures, out)
    with pytest.raises(UsageError, match=r"another run \(seed was 0 and is now 1\)"):
        run_events(captures, out, "--seed 1")
    (tmp_path / "push.txt").write_text(ecat_text(sessions=20, seed=1))
    with pytest.raises(UsageError, match="data_digest"):
        run_events(tmp_path / "push.txt", out)
    assert contents(out) == before


def test_a_folder_in_use_or_of_other_files_is_refused(captures, tmp_path):
    with FileLock(tmp_path / ".lock"), pytest.raises(UsageError, match="another process"):
        run_events(captures, tmp_path)
    (tmp_path / "metrics.json").write_text("mine")
    with pytest.raises(UsageError, match="other files"):
        run_events(captures, tmp_path)
    assert (tmp_path / "metrics.json").read_text() == "mine"


def test_another_programs_settings_are_left_alone(captures, tmp_path):
    (tmp_path / "settings.json").write_text('{"theme": "dark"}')
    with pytest.raises(UsageError, match="other files"):
        run_events(captures, tmp_path)
    assert contents(tmp_path) == {"settings.json": b'{"theme": "dark"}'}


def test_a_diverging_run_stops(captures, tmp_path):
    with pytest.raises(UsageError, match="lower --learning-rate"):
        run_events(captures, tmp_path, "--learning-rate 1e30 --model lstm-w")


def test_a_mistake_is_one_line(tmp_path):
    with pytest.raises(SystemExit, match=r"error: .*nowhere: expected a file, found nothing"):
        run_script(lambda: run_events(tmp_path / "nowhere", tmp_path / "run"))


def test_a_script_prints_to_a_stream_that_is_no_file():
    with contextlib.redirect_stdout(io.StringIO()) as output:
        run_script(lambda: print("café"))
    assert output.getvalue() == "café\n"


@pytest.mark.parametrize("lines", [1, 100_000])
def test_a_closed_pipe_ends_a_script_quietly(lines):
    code = "from training.command_line import run_script; input(); "
    code += f"run_script(lambda: print('line\\n' * {lines}))"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    examples = Path(train_events.__file__).parent
    with subprocess.Popen([sys.executable, "-c", code], cwd=examples, **pipes) as script:
        script.stdout.close()
        _, errors = script.communicate(b"start\n")
    assert (script.returncode, errors) == (141, b"")


@pytest.mark.parametrize(
    ("script", "data", "options"),
    [
        (train_events, "captures", f"{runs.SMALL_EVENTS} --recipe paper --dropout 0"),
        (
            train_interactions,
            "clip_folder",
            f"{runs.SMALL_VIDEO} --frames 3 --no-mirror --dropout 0",
        ),
    ],
    ids=["events", "interactions"],
)
def test_two_processes_train_as_one_does(script, data, options, tmp_path, request):
    """The options leave nothing to chance but the order of the samples."""
    data = request.getfixturevalue(data)
    script.main(runs.command_line(data, tmp_path / "one", options))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    torchrun += ["--local-addr", "127.0.0.1", "--nproc-per-node", "2", script.__file__]
    subprocess.run(torchrun + runs.command_line(data, tmp_path / "two", options), check=True)
    torch.testing.assert_close(
        losses_in(tmp_path / "two"), losses_in(tmp_path / "one"), rtol=1e-4, atol=0
    )
    assert metrics_of(tmp_path / "two")["confusion"] == metrics_of(tmp_path / "one")["confusion"]
