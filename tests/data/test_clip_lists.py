import math
import os
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fastconvlstm.data.clip_lists import MAX_TABLE_BYTES, class_names, find_clips, split_clips
from fastconvlstm.data.clips import Clip
from fastconvlstm.data.files import DataError, DataWarning
from tests.data.samples import touch

TABLE = "path,label,start,end,split\nday 1/a.mp4,hug,1.5,62,train\nb.mp4,wave,,,test\n"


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
    np.save(tmp_path / "hug/3.npy", np.zeros((8, 8, 8)))
    with pytest.warns(DataWarning, match=r": hug/2\.jpg, hug/notes\.txt, README\.md$"):
        found = listed(tmp_path)
    assert found == [
        ("hug/2.mp4", "hug"),
        ("hug/3.npy", "hug"),
        ("hug/10.AVI", "hug"),
        ("wave/ann/1", "wave"),
        ("wave/still", "wave"),
    ]


def test_train_and_test_folders_give_the_split(tmp_path):
    touch(tmp_path, "Train/hug/1.mp4", "Train/wave/1.mp4", "val/Hug/1.mp4")
    training, test = split_clips(find_clips(tmp_path), seed=0)
    assert [clip.path.parts[-3] for clip in training + test] == ["Train", "Train", "val"]
    assert class_names(training + test) == ["hug", "wave"]


@pytest.mark.parametrize(
    ("layout", "held_out"),
    [
        ("{side}/{label}", "dev"),
        ("videos_{side}/{label}", "val"),
        ("{side}_256/{label}/day", "eval"),
        ("{label}/{side}", "test"),
    ],
)
def test_other_names_and_places_of_the_sides(tmp_path, layout, held_out):
    for side in ("train", held_out):
        touch(tmp_path, *(layout.format(side=side, label=label) + "/1.mp4" for label in "ab"))
    training, test = split_clips(find_clips(tmp_path), seed=0)
    assert [clip.label for clip in training + test] == list("abab")
    assert all(held_out in str(clip.path.relative_to(tmp_path)) for clip in test)


def test_what_lies_beside_the_sides_is_named_and_is_no_class(tmp_path):
    touch(tmp_path, "train/a/1.mp4", "val/a/1.mp4", "test/1.mp4", "runs/1/1.png", "new/1.mp4")
    with pytest.warns(DataWarning, match=r": new, runs, test/1\.mp4$"):
        assert listed(tmp_path) == [("train/a/1.mp4", "a"), ("val/a/1.mp4", "a")]


def test_a_class_may_be_called_train(tmp_path):
    touch(tmp_path, "train/1.mp4", "bus/1.mp4", "training dog/1.mp4", "test drive/1.mp4")
    assert class_names(find_clips(tmp_path)) == ["bus", "test drive", "train", "training dog"]


@pytest.mark.parametrize(
    "name",
    [
        "v_{label}_g{source:02}_c{cut:02}.avi",
        "v_{label}_g{source:02}_c{cut:02}/img_1.jpg",
        "-{label}_aBcDeF-{source}_{cut:06}_000099.mp4",
        "Film_{source}_{label}_u_nm_np1_fr_goo_{cut}.avi",
        "person{source:02}_{label}_d{cut}_uncomp.avi",
        "{label} take {source}-Scene-{cut:03}.mp4",
        "visit {source}/{cut}.mp4",
    ],
)
def test_clips_of_one_source_stay_on_one_side(tmp_path, name):
    sources = {
        tmp_path / label / name.format(label=label, source=source, cut=cut): (label, source)
        for label in "ab"
        for source in range(8)
        for cut in range(3)
    }
    touch(tmp_path, *sources)
    sources |= {path.parent: source for path, source in sources.items() if path.suffix == ".jpg"}
    training, test = split_clips(find_clips(tmp_path), seed=0)
    assert Counter(clip.label for clip in test) == {"a": 6, "b": 6}
    assert not {sources[clip.path] for clip in training} & {sources[clip.path] for clip in test}


def test_a_video_stays_with_the_folder_of_its_frames(tmp_path):
    touch(tmp_path, *(f"hug/{number}{end}" for number in range(4) for end in (".mp4", "/1.jpg")))
    video, frames = split_clips(find_clips(tmp_path), seed=0)[1]
    assert video.path.stem == frames.path.stem


def test_the_only_source_of_a_class_is_divided_with_a_warning(tmp_path):
    touch(tmp_path, *(f"hug/hug_clip{cut}.mp4" for cut in range(4)), "wave/1.mp4", "wave/2.mp4")
    with pytest.warns(DataWarning, match="hug is the only source of its class"):
        _, test = split_clips(find_clips(tmp_path), seed=0)
    assert [clip.label for clip in test] == ["hug", "wave"]


@pytest.mark.parametrize("title", ["subject_id", "Participant", "source video", "note"])
def test_a_table_is_split_by_its_people_or_else_by_its_recordings(tmp_path, title):
    files = range(16) if title != "note" else [row // 4 for row in range(16)]
    rows = [f"{file}.mp4,{row % 2},{row},{row + 1},p{row // 4}" for row, file in enumerate(files)]
    clips = read_table(tmp_path, "\n".join([f"path,label,start,end,{title}", *rows]))
    for seed in range(5):
        _, test = split_clips(clips, seed)
        assert len(test) == 4
        assert len({clip.seconds[0] // 4 for clip in test}) == 1


def test_a_draw_leaves_every_class_something_to_train_on():
    rows = [("a", "ann"), ("rare", "ann"), ("a", "bob"), ("b", "bob"), ("a", "cy"), ("b", "cy")]
    clips = [Clip(Path(label + group), label, group=group) for label, group in rows]
    assert {split_clips(clips, seed)[1][0].group for seed in range(20)} == {"bob", "cy"}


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
        (["hug/1.mp4", "runs/a/curves.png"], "runs: expected videos"),
        (["train/hug/1.mp4", "holdout/hug/1.mp4"], "train: expected a class"),
        (["videos/hug/1.mp4", "rawframes/hug/1/1.jpg"], "rawframes: expected a class"),
        (["train/1.mp4", "test/1.mp4"], "found none"),
        ([f"{a}_{b}/hug/1.mp4" for a in "xy" for b in ("train", "val")], "expected one split"),
    ],
)
@pytest.mark.filterwarnings("ignore::fastconvlstm.data.files.DataWarning")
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
        TABLE.replace("start,end,split", "t_start,t_end,phase"),
        TABLE.replace("end", "duration").replace("62", "60.5"),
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
        ("a.mp4,hug,1,2\n", "line 1: expected a header"),
        ("path,kind\na.mp4,hug\n", "line 1: expected a header"),
        (TABLE.replace("start,end", "clip_start,clip_end"), "got the column 'clip_start'"),
        (TABLE.replace("start,end", "onset,offset"), "got the column 'onset'"),
        (TABLE.replace("start,end", "From,To"), "got the column 'From'"),
        (TABLE.replace("end", "length"), "got the column 'length'"),
        (TABLE.replace("end", "begin"), "one column for the start, got 'start' and 'begin'"),
        ("path,label,is_test\na.mp4,hug,1\n", "got the column 'is_test'"),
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


def test_a_segment_in_frames_beside_columns_of_no_concern(tmp_path):
    header = "file class frame_start frame_end gender duration first_name weekend"
    assert read_table(tmp_path, f"{header}\na.mp4 hug 10 20 f 9.5 Ann no\n") == [
        Clip(tmp_path / "a.mp4", "hug", frame_range=(10, 20))
    ]


def test_an_oversized_table_is_refused_unread(tmp_path):
    touch(tmp_path, "clips.csv")
    os.truncate(tmp_path / "clips.csv", MAX_TABLE_BYTES + 1)
    with pytest.raises(DataError, match=r"clips\.csv: expected at most"):
        find_clips(tmp_path / "clips.csv")
