import os
import re

import pytest
import torch

from fastconvlstm.data import ecat, event_tuples
from fastconvlstm.data.ecat import read_captures, split_captures
from fastconvlstm.data.event_windows import EventWindows
from fastconvlstm.data.files import DataError, DataWarning
from tests.data.samples import EVENTS, ecat_text

TEXT = ecat_text()


def read(tmp_path, content, name="push.txt"):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_captures(tmp_path)


def test_roles_become_slots_and_events_label_windows_by_position(tmp_path):
    captures = read(tmp_path, TEXT.replace('start="5"', 'start="9"'))
    assert [tuple(capture.labels[1].tolist()) for capture in captures[:2]] == list(EVENTS.values())
    assert captures[0].windows().shape == (3, 20, 63)
    assert torch.equal(captures[0].windows()[1], captures[0].frames[5:25])
    first_rig = re.search(r'"rig">([^<]*)', TEXT)[1]
    assert captures[0].frames[0, :39].tolist() == pytest.approx(
        list(map(float, first_rig.split(",")))
    )


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + TEXT.replace("\n", "\r\n"),
        TEXT.replace("utf-8", "utf-16").encode("utf-16"),
        TEXT.replace(",", " , "),
        TEXT.replace("</o>", ",\n</o>"),
        TEXT.replace("Subject", "SUBJECT").replace("pulls", "Pulls").replace("Theme", "Locative"),
        TEXT.replace("<project>", '<project xmlns="urn:ecat"><!-- a note --><session name="x"/>'),
    ],
    ids=["windows", "utf-16", "spaces", "trailing comma", "spelling", "namespace"],
)
def test_ordinary_variants_read_the_same(tmp_path, content):
    clean = read(tmp_path, TEXT)
    (tmp_path / "push.txt").unlink()
    (tmp_path / "._push.txt").write_bytes(b"\0\5")
    for got, expected in zip(read(tmp_path, content, "push.XML"), clean, strict=True):
        assert torch.equal(got.frames, expected.frames)
        assert torch.equal(got.labels, expected.labels)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        (TEXT[: len(TEXT) // 2], "whole ECAT file"),
        (TEXT.replace('"rig">', '"rig">1,', 1), "'take0', frame 0: expected a rig of 39"),
        (re.sub(r'"rig">[^,]*', '"rig">x', TEXT), "frame 0: could not convert"),
        (re.sub(r'"rig">[^,]*', '"rig">NaN', TEXT), "frame 0: expected coordinates in metres"),
        (TEXT.replace('no="3"', 'no="4"'), "frame 3: expected frames numbered from 0"),
        (re.sub('<event start="5".*', "", TEXT), "expected 3 events.*got 2"),
        (TEXT.replace("pulls", "throws"), "'take1', event 0.*throws"),
        (TEXT.replace("Theme", "Subject"), "distinct roles"),
    ],
    ids=lambda value: value if len(value) < 50 else "",
)
def test_a_broken_file_is_refused_by_name(tmp_path, content, message):
    with pytest.raises(DataError, match=f"push.txt.*{message}"):
        read(tmp_path, content)


def test_an_oversized_file_is_refused_unread(tmp_path):
    (tmp_path / "big.txt").touch()
    os.truncate(tmp_path / "big.txt", ecat.MAX_FILE_BYTES + 1)
    with pytest.raises(DataError, match=r"big\.txt: expected at most"):
        read_captures(tmp_path)


def test_captures_without_events_can_be_read_but_not_trained_on(tmp_path):
    captures = read(tmp_path, re.sub("<event .*", "", TEXT))
    assert captures[0].labels is None
    with pytest.raises(DataError, match="'take0': expected events"):
        EventWindows(captures)


def test_other_files_are_named(tmp_path):
    (tmp_path / "pull.txt.bak").touch()
    with pytest.warns(DataWarning, match=r"pull\.txt\.bak"):
        assert len(read(tmp_path, TEXT)) == 5


def test_a_short_capture_has_no_windows(tmp_path):
    assert read(tmp_path, ecat_text(1, frames=19))[0].windows().shape == (0, 20, 63)


def test_files_of_one_capture_are_split_too(tmp_path):
    for index in range(5):
        captures = read(tmp_path, ecat_text(1, 20), f"{index}.txt")
    assert [len(side) for side in split_captures(captures)] == [3, 2]


def test_the_published_data_and_its_split(data_folder):
    captures = read_captures(data_folder / "ecat")
    assert sum(len(capture.frames) for capture in captures) == 28_902
    sides = split_captures(captures[::-1])
    assert [len(side) for side in sides] == [215, 144]
    training, test = map(EventWindows, sides)
    assert (len(training), len(test)) == (2708, 1851)
    assert event_tuples.is_valid(torch.cat([training.labels, test.labels])).all()
    assert event_tuples.most_frequent(training.labels).tolist() == [1, 2, 3, 3, 2]
