import os
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils import serialization

from fastconvlstm.data.clip_format import ClipFormat
from fastconvlstm.data.files import DataError
from fastconvlstm.models import EventModel, InteractionModel, checkpoint_of, load_model

# Tiny random models, each saved with an input and its output. They are never written again.
STORED = Path(__file__).parent / "format_1"


@pytest.mark.parametrize(
    ("name", "kind"), [("events.pt", EventModel), ("interactions.pt", InteractionModel)]
)
def test_checkpoints_of_format_1_keep_their_meaning(name, kind):
    stored = torch.load(STORED / name, weights_only=True)
    model = load_model(STORED / name, kind)
    torch.testing.assert_close(model(stored["input"]), stored["output"], atol=1e-4, rtol=0)


def test_a_model_built_from_numpy_numbers_loads_again(tmp_path):
    size, share = np.int64(4), np.float64(0.25)
    clip_format = ClipFormat(size, (8 * size, 8 * size), None, np.True_, share)
    options = {"backbone_weights": None, "hidden_channels": size, "clip_format": clip_format}
    video = InteractionModel(["hug", "wave"], "test_resnet", head="lrcn", **options)
    for model in (video, EventModel(size, dropout=share)):
        torch.save(checkpoint_of(model), tmp_path / "checkpoint.pt")
        assert load_model(tmp_path, type(model)).config == model.config


def test_a_wrapped_model_is_refused():
    with pytest.raises(TypeError, match="model: expected an EventModel or an InteractionModel"):
        checkpoint_of(torch.nn.Sequential(EventModel(2)))


def test_a_folder_of_runs_names_one_of_them(tmp_path):
    (tmp_path / "seed-0").mkdir()
    (tmp_path / "seed-0" / "checkpoint.pt").touch()
    with pytest.raises(DataError, match=r"a folder of runs such as .*seed-0"):
        load_model(tmp_path, EventModel)


def test_another_models_checkpoint_is_refused():
    with pytest.raises(DataError, match=r"events\.pt: expected a checkpoint of InteractionModel"):
        load_model(STORED / "events.pt", InteractionModel)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda path: os.truncate(path, 5000), "a whole checkpoint"),
        (lambda path: torch.save({"weights": Path("code")}, path), "a whole checkpoint"),
        (lambda path: torch.save({"weight": torch.ones(1)}, path), "a fastconvlstm checkpoint"),
        (lambda path: torch.save({"format_version": 2}, path), "format version 1, got 2"),
        (lambda path: torch.save({"format_version": 1}, path), "a whole checkpoint, but it lacks"),
        (lambda path: torch.save(torch.load(path) | {"weights": {}}, path), "weights that fit"),
    ],
    ids=["truncated", "pickled object", "state dict", "newer", "no model", "no weights"],
)
def test_other_files_are_refused_by_name(tmp_path, change, message):
    torch.save(checkpoint_of(EventModel(2)), tmp_path / "checkpoint.pt")
    change(tmp_path / "checkpoint.pt")
    with pytest.raises(DataError, match=rf"checkpoint\.pt: expected {message}"):
        load_model(tmp_path, EventModel)


def test_one_flipped_bit_in_the_weights_is_refused(tmp_path):
    model, path = EventModel(2), tmp_path / "checkpoint.pt"
    torch.save(checkpoint_of(model), path)
    content = bytearray(path.read_bytes())
    content[content.index(max(model.parameters(), key=torch.numel).detach().numpy().tobytes())] ^= 1
    path.write_bytes(content)
    with pytest.raises(DataError, match=r"checkpoint\.pt: the file is damaged"):
        load_model(path, EventModel)


@pytest.mark.parametrize("is_zip", [False, True])
def test_a_checkpoint_saved_without_checksums_opens(tmp_path, is_zip):
    model = EventModel(2)
    with serialization.config.patch({"save.compute_crc32": False}):
        torch.save(checkpoint_of(model), tmp_path / "a.pt", _use_new_zipfile_serialization=is_zip)
    loaded = load_model(tmp_path / "a.pt", EventModel)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
