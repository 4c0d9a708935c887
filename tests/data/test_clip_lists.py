import math
import os
from collections import Counter
from pathlib import Path

import pytest
from PIL import Image

from fastconvlstm.data.clip_lists import class_names, find_clips, split_clips
from fastconvlstm.data.clip_table import MAX_TABLE_BYTES
from fastconvlstm.data.clips import Clip
from fastconvlstm.data.files import DataError

TABLE = "path,label,start,end,split\nday 1/a.mp4,hug,1.5,62,train\nb.mp4,wave,,,test\n"


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def listed(root):
    return [(clip.path.relative_to(root).as_posix(), clip.label) for clip in find_clips(root)]


def read_table(tmp_path, content):
    (tmp_path / "clips.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return find_clips(tmp_path / "clips.csv")


def test_class_folders_of_videos_and_of_frame_folders(tmp_path):
    touch(tmp_path, "hug/10.AVI", "hug/2.mp4", "hug/2.jpg", "hug/._2.mp4", "hug/notes.txt")
    touch(tmp_path, "wave/ann/1/0.png", "wave/ann/1/1.png", "README.md", "__MACOSX/hug/2.mp4")
    (tmp_path / "wave/still").mkdir()
    Image.new("L", (4, 4)).save(tmp_path / "wave/still/0.gif")
    assert listed(tmp_path) == [
        ("hug/2.mp4", "hug"),
        ("hug/10.AVI", "hug"),
        ("wave/ann/1", "wave"),
        ("wave/still", "wave"),
    ]


def test_train_and_test_folders_give_the_split(tmp_path):
    touch(tmp_path, "Train/hug/1.mp4", "Train/wave/1.mp4", "val/Hug/1.mp4")
    training, test = split_clips(find_clips(tmp_path), seed=0)
    assert [clip.path.parts[-3] for clip in training + test] == ["Train", "Train", "val"]
    assert class_names(training + test) == ["hug", "wave"]


@pytest.mark.parametrize("ending", [".avi", "/0.jpg"])
def test_jpl_names_are_split_by_whole_sets(tmp_path, ending):
    touch(
        tmp_path, *(f"{group}_{label}{ending}" for group in range(1, 13) for label in range(1, 8))
    )
    clips = find_clips(tmp_path)
    assert class_names(clips) == list("1234567")
    splits = [split_clips(clips, seed, 0.5) for seed in (0, 0, 1)]
    assert splits[0] == splits[1] != splits[2]
    for training, test in splits:
        assert len(training) == len(test) == 42
        assert not {clip.group for clip in training} & {clip.group for clip in test}


def test_a_random_split_takes_a_share_of_each_class():
    labels = "a" * 8 + "b" * 2 + "c"
    clips = [Clip(Path(str(index)), label) for index, label in enumerate(labels)]
    training, test = split_clips(clips, seed=3)
    assert Counter(clip.label for clip in test) == {"a": 2, "b": 1}
    assert set(training) | set(test) == set(clips)


def test_segments_of_one_recording_that_overlap_stay_on_one_side():
    spans = [(0, 2), (1, 3), (2.5, 4), (4, 5), (6, 7)]
    clips = [Clip(Path("a.mp4"), "hug", span) for span in spans]
    for seed in range(10):
        _, test = split_clips(clips, seed)
        assert len(set(test) & set(clips[:3])) in (0, 3)


@pytest.mark.parametrize(
    ("sides", "message"),
    [(("train", "train"), "hold out"), (("train", "test"), r"missing \['b'\]")],
)
def test_an_impossible_split_is_refused(sides, message):
    clips = [Clip(Path(label), label, split=side) for label, side in zip("ab", sides, strict=True)]
    with pytest.raises(DataError, match=message):
        split_clips(clips, 0)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["notes.txt"], "found none"),
        (["hug/1.mp4", "stray.mp4"], r"stray\.mp4: expected it in a class folder"),
        (["hug/1.jpg"], "hug: expected videos or a folder for each clip"),
        (["hug/1.mp4", "wave/1.xyz"], "wave: expected videos"),
    ],
)
def test_an_unknown_layout_is_refused(tmp_path, names, message):
    touch(tmp_path, *names)
    with pytest.raises(DataError, match=message):
        find_clips(tmp_path)


@pytest.mark.parametrize(
    "content",
    [
        TABLE,
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        TABLE.replace("\n", "\r"),
        TABLE.replace(",", ";").replace("1.5", "1,5"),
        TABLE.replace(",", "\t"),
        TABLE.replace(",", " , "),
        "My clips\n\n" + TABLE.replace("\n", ",\n,,,,,\n"),
        TABLE.replace("path,label,start", '"File Name","Class",Start (s)').replace("test", "Test"),
        TABLE.replace("/", "\\").replace("62", "0:01:02"),
        TABLE.replace("\n", ",note\n"),
    ],
)
def test_ordinary_variants_of_a_table_read_the_same(tmp_path, content):
    assert read_table(tmp_path, content) == [
        Clip(tmp_path / "day 1/a.mp4", "hug", (1.5, 62), split="train"),
        Clip(tmp_path / "b.mp4", "wave", (0, math.inf), split="test"),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a.mp4,hug\n", "expected a header"),
        ("path,label\n", "expected rows"),
        (TABLE.encode("utf-16"), "UTF-8"),
        (TABLE[:-9], "line 3: expected 5 cells"),
        (TABLE + '"c.mp4', "line 4: unexpected end"),
        (TABLE.replace("hug", "hug,long"), "line 2: expected 5 cells, got 6"),
        (TABLE.replace("hug", ""), "line 2: expected a label"),
        (TABLE.replace("1.5", '"1,500"'), "line 2: start: expected a number"),
        (TABLE.replace("1.5", "70"), "line 2: expected start before end"),
        (TABLE.replace("start", "start_ms"), "got the column 'start_ms'"),
        (TABLE.replace("test", "maybe"), "line 3: split"),
        (TABLE.replace("test", ""), "a split in every row"),
        (TABLE + "./b.mp4,wave,,,train\n", r"b\.mp4 twice"),
    ],
)
def test_a_broken_table_is_refused_with_its_cause(tmp_path, content, message):
    with pytest.raises(DataError, match=f"clips.csv.*{message}"):
        read_table(tmp_path, content)


def test_an_oversized_table_is_refused_unread(tmp_path):
    touch(tmp_path, "clips.csv")
    os.truncate(tmp_path / "clips.csv", MAX_TABLE_BYTES + 1)
    with pytest.raises(DataError, match=r"clips\.csv: expected at most"):
        find_clips(tmp_path / "clips.csv")
