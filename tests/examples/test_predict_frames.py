import json
import re

import numpy as np
import pytest
import torch
from PIL import Image

import predict_frames
from fastconvlstm.data.files import DataError
from training.command_line import UsageError, run_script

QUICK = "--cpu --steps 2 --frames 4 --batch-size 2 --crop 8 --hidden-channels 4"


def run(tmp_path, words="", data=None):
    words = [*QUICK.split(), *words.split(), "--out", str(tmp_path / "runs")]
    folder = predict_frames.main(words + (["--data", str(data)] if data else []))
    return folder, json.loads((folder / "metrics.json").read_text())


def write_clip(folder, count, size=(9, 11), channels=(), dtype=np.uint8, top=200):
    folder.mkdir(parents=True)
    scene = np.random.default_rng(count).integers(0, top, (*size, *channels)).astype(dtype)
    for index in range(count):
        Image.fromarray(np.roll(scene, index, 1)).save(folder / f"{index}.png")


def test_it_learns_moving_digits_and_prints_both_speeds(tmp_path, capsys):
    folder, metrics = run(tmp_path, "--steps 60 --crop 32 --hidden-channels 8 --learning-rate 0.02")
    assert metrics["model_error"] < 0.9 * metrics["last_frame_error"]
    printed = capsys.readouterr().out
    assert "plain PyTorch" in printed
    assert "as fast" in printed
    assert Image.open(folder / "frames.png").width >= 600
    saved = torch.load(folder / "model.pt")
    predict_frames.FramePredictor(**saved["sizes"]).load_state_dict(saved["model"])


def test_it_beats_the_last_frame_on_an_unseen_rain_event(tmp_path, data_folder, capsys):
    words = "--no-data 255 --steps 200 --crop 32 --hidden-channels 16 --learning-rate 0.012"
    words += " --batch-size 4"
    _, metrics = run(tmp_path, words, data_folder / "radar")
    assert "as palette indices" in capsys.readouterr().out
    assert metrics["held_out"] == "20170131"
    assert metrics["model_error"] < 0.9 * metrics["last_frame_error"]


def test_a_diverging_run_stops(tmp_path):
    write_clip(tmp_path / "data", 9)
    with pytest.raises(UsageError, match="lower --learning-rate"):
        run(tmp_path, "--steps 9 --learning-rate 1e30", tmp_path / "data")


@pytest.mark.parametrize("fill", [np.float32(-3.4e38), np.float32(1e20), 9.969209968386869e36])
def test_a_fill_value_is_named_with_the_option_that_masks_it(tmp_path, fill):
    frames = np.random.default_rng(0).random((9, 8, 12, 2)).astype(type(fill))
    frames[3:, 0, 0] = fill
    np.save(tmp_path / "rain.npy", frames)
    with pytest.raises(UsageError, match=r"rain\.npy, frame 3: .*--no-data=") as refusal:
        run(tmp_path, "--max-side 6", tmp_path / "rain.npy")
    option = re.search(r"--no-data=\S+", str(refusal.value))[0]
    assert run(tmp_path, option, tmp_path / "rain.npy")[1]["last_frame_error"] < 1


def test_a_full_disk_is_one_line_and_leaves_no_file(tmp_path, monkeypatch):
    resource = pytest.importorskip("resource")
    write_clip(tmp_path / "data", 9)
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    save = predict_frames.write_tensors

    def save_with_no_room(*arguments):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, usual[1]))
        try:
            save(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)

    monkeypatch.setattr(predict_frames, "write_tensors", save_with_no_room)
    with pytest.raises(SystemExit) as stop:
        run_script(lambda: run(tmp_path, data=tmp_path / "data"))
    assert re.fullmatch(r"error: .*model\.pt: cannot be written: File too large", stop.value.code)
    assert not list((tmp_path / "runs/run-1").iterdir())


def test_a_test_folder_is_held_out(tmp_path):
    for name in ("test/a", "train/a", "train/b"):
        write_clip(tmp_path / "data" / name, 4)
    assert run(tmp_path, data=tmp_path / "data")[1]["held_out"] == "test/a"


def test_a_prediction_never_sees_its_own_frame():
    model = predict_frames.FramePredictor(1, 4)
    torch.nn.init.normal_(model.head.weight)
    frames = torch.rand(4, 1, 1, 5, 7)
    torch.testing.assert_close(model(frames)[:2], model(frames[:2]))


def test_pixels_without_data_are_neither_scored_nor_trained_on():
    window = torch.arange(4.0).reshape(4, 1, 1, 1, 1).repeat(1, 1, 1, 2, 2)
    window[:, ..., 0, 0] = window[3, ..., 1, 1] = torch.nan
    assert predict_frames.squared_error(window[:-1], window) == (5, 5)
    model = predict_frames.FramePredictor(1, 4)
    predict_frames.loss_of(model, window).backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


def test_clips_of_any_size_depth_and_colour_train_together(tmp_path, capsys):
    write_clip(tmp_path / "data" / "clip2", 5, (12, 7), dtype=np.uint16, top=4000)
    write_clip(tmp_path / "data" / "clip10", 6, channels=(3,))
    write_clip(tmp_path / "data" / "clip1", 4)
    write_clip(tmp_path / "data" / "thumbnails", 1)
    assert run(tmp_path, data=tmp_path / "data")[1]["held_out"] == "clip10"
    assert "thumbnails: left out" in capsys.readouterr().out


def test_a_second_run_repeats_the_first_and_leaves_its_files_alone(tmp_path):
    write_clip(tmp_path / "data", 9)
    first, metrics = run(tmp_path, data=tmp_path / "data")
    files = {path: path.read_bytes() for path in first.iterdir()}
    second, again = run(tmp_path, data=tmp_path / "data")
    assert metrics["held_out"] == "the last 4 frames"
    assert again["model_error"] == metrics["model_error"]
    assert second != first
    assert files == {path: path.read_bytes() for path in first.iterdir()}


@pytest.mark.parametrize(
    ("data", "words", "message"),
    [
        ("absent", "", "expected a folder of frames, found nothing"),
        ("data", "--frames 6", "expected folders of at least 6 images"),
        ("data/a", "", "expected a second clip to hold out"),
        ("data", "--held-out c", r"--held-out: expected some but not all of \['a', 'b'\]"),
        ("data", "--held-out a b/", "--held-out: expected some but not all"),
        ("data", "--no-data 0", "expected pixels with data in b"),
        ("data", "--no-data 0 --held-out a", "expected pixels with data in the training clips"),
    ],
)
def test_unusable_data_is_refused_before_anything_is_written(tmp_path, data, words, message):
    write_clip(tmp_path / "data" / "a", 5)
    write_clip(tmp_path / "data" / "b", 5, top=1)
    with pytest.raises((UsageError, DataError), match=message):
        run(tmp_path, words, tmp_path / data)
    assert not (tmp_path / "runs").exists()
