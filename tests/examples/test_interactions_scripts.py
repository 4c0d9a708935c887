import shutil

import predict_interactions
import pytest
import torch

import fastconvlstm
from fastconvlstm.data.files import DataError, DataWarning
from tests.data.samples import moving_square, write_video
from tests.examples.runs import checkpoint_in, losses_in, run_video
from training import clip_cache
from training.command_line import UsageError

LEARN = "--iterations 60 --learning-rate 0.01 --dropout 0"


def test_from_videos_to_a_prediction_and_a_stream(clip_folder, tmp_path, capsys):
    metrics = run_video(clip_folder, tmp_path / "run", LEARN)
    assert metrics["accuracy"] == 1
    assert metrics["confusion"] == [[3, 0], [0, 3]]
    left = {path.name for path in (tmp_path / "run").iterdir()} - {".lock"}
    assert left == {"checkpoint.pt", "confusion.png", "curves.png", "metrics.json", "settings.json"}

    checkpoint = str(shutil.move(tmp_path / "run" / "checkpoint.pt", tmp_path))
    video = str(write_video(tmp_path / "new.mp4", moving_square("down", seed=99)))
    capsys.readouterr()
    predict_interactions.main([checkpoint, video])
    assert capsys.readouterr().out.startswith(f"{video}: down ")
    predict_interactions.main([checkpoint, video, "--stream"])
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert len(lines) > 1
    assert lines[-1][:2] == ["0.28", "down"]
    predict_interactions.main([checkpoint, video, video, "--stream"])
    assert capsys.readouterr().out.splitlines().count(f"{video}:") == 2


def test_a_pipe_needs_the_stream_option(capsys):
    with pytest.raises(SystemExit):
        predict_interactions.main(["checkpoint.pt", "-"])
    assert "a pipe needs --stream" in capsys.readouterr().err


def test_the_users_own_cache_folder_outlasts_a_run(clip_folder, tmp_path):
    (tmp_path / ".cache").mkdir()
    (tmp_path / ".cache" / "mine").write_text("kept")
    run_video(clip_folder, tmp_path)
    assert (tmp_path / ".cache" / "mine").read_text() == "kept"


@pytest.mark.parametrize("model", ["convlstm", "lrcn"])
def test_the_papers_recipe_trains_the_backbone_too(clip_folder, tmp_path, model):
    options = f"--recipe paper --model {model} --crop-size 28 --held-out 0.1"
    run_video(clip_folder, tmp_path / "still", f"{options} --learning-rate 0")
    run_video(clip_folder, tmp_path / "moved", options)
    still, moved = (checkpoint_in(tmp_path / name)["weights"] for name in ("still", "moved"))
    name = "backbone.network.conv1.0.weight"
    assert 0 < (moved[name] - still[name]).abs().max() < 3 * 1e-4  # RMSProp's largest steps


def test_repeats_draw_new_splits_and_a_cache_spares_the_decoding(
    clip_folder, tmp_path, monkeypatch
):
    options = f"--repeats 2 --model lrcn --cache {tmp_path / 'cache'}"
    first, second = run_video(clip_folder, tmp_path / "a", options)["runs"]
    assert {row["clip"] for row in first["held_out"]} != {row["clip"] for row in second["held_out"]}
    monkeypatch.delattr(clip_cache, "read_clip")
    run_video(clip_folder, tmp_path / "b", options)
    assert torch.equal(losses_in(tmp_path / "a/seed-1"), losses_in(tmp_path / "b/seed-1"))


def test_a_list_trains_and_damaged_cache_entries_are_made_again(clip_folder, tmp_path):
    for name, numbers in (("train", range(4)), ("test", (4, 5))):
        (tmp_path / name).write_text("".join(f"down/{n}.mp4 {n % 2}\n" for n in numbers))
    options = f"--test-data {tmp_path / 'test'} --root {clip_folder} --cache {tmp_path / 'cache'}"
    assert len(run_video(tmp_path / "train", tmp_path / "a", options)["held_out"]) == 2
    for entry in (tmp_path / "cache").iterdir():
        with entry.open("r+b") as file:
            file.seek(entry.stat().st_size // 2)
            file.write(b"damage" * 20)
    with pytest.warns(DataWarning, match="damaged.*made again"):
        run_video(tmp_path / "train", tmp_path / "b", options)
    assert torch.equal(losses_in(tmp_path / "a"), losses_in(tmp_path / "b"))


def test_every_unreadable_clip_is_named_before_training(clip_folder, tmp_path):
    data = shutil.copytree(clip_folder, tmp_path / "clips")
    for name in ("3.mp4", "7.mp4"):
        (data / "down" / name).write_bytes(b"broken")
    with pytest.raises(DataError, match=r"2 of 24 clips cannot be read:\n.*3\.mp4.*\n.*7\.mp4"):
        run_video(data, tmp_path / "run")
    assert not (tmp_path / "run" / "checkpoint.pt").exists()
    for name in ("3.mp4", "7.mp4"):
        (data / "down" / name).unlink()
    assert len(run_video(data, tmp_path / "run")["held_out"]) == 5


def test_missing_weights_stop_the_run(clip_folder, tmp_path):
    with pytest.raises(UsageError, match=r"nowhere\.pth"):
        run_video(clip_folder, tmp_path, "--backbone-weights nowhere.pth")


def test_training_follows_the_reference_back_end(clip_folder, tmp_path):
    options = "--iterations 30 --learning-rate 0.005 --dropout 0 --hidden-channels 16"
    for backend in ("cpu", "reference"):
        with fastconvlstm.backend(backend):
            run_video(clip_folder, tmp_path / backend, options)
    losses = losses_in(tmp_path / "cpu")
    assert losses[-5:].mean() < 0.8 * losses[0]
    torch.testing.assert_close(losses, losses_in(tmp_path / "reference"), rtol=1e-3, atol=1e-5)
