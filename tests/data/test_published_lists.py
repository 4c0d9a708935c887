import pytest

from fastconvlstm.data.clip_lists import find_clips
from fastconvlstm.data.clips import Clip
from fastconvlstm.data.files import DataError, DataWarning
from tests.data.samples import touch


def write(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text.encode())
    return path


def test_the_lists_of_ucf101(tmp_path):
    names = ["Hop/v_Hop_g08_c01.avi", "Wave/v_Wave_g08_c01.avi", "Hop/v_Hop_g01_c01.avi"]
    touch(tmp_path / "UCF-101", *names)
    lists = tmp_path / "ucfTrainTestlist"
    training = write(lists / "trainlist01.txt", f"{names[0]} 1\r\n{names[1]} 2\r\n")
    test = write(lists / "testlist01.txt", f"{names[2]}\r\n")
    assert find_clips(training, test=test) == [
        Clip(tmp_path / "UCF-101" / name, name.partition("/")[0], split=side)
        for name, side in zip(names, ("train", "train", "test"), strict=True)
    ]


def test_the_lists_of_mmaction2(tmp_path):
    touch(tmp_path, "videos/air drumming/a 1.mp4", "rawframes/air drumming/a/img_1.jpg")
    videos = write(tmp_path / "videos.txt", "air drumming/a 1.mp4 7\n\nb.mp4\t0\n")
    assert find_clips(videos) == [
        Clip(tmp_path / "videos/air drumming/a 1.mp4", "7"),
        Clip(tmp_path / "videos/b.mp4", "0"),
    ]
    frames = write(tmp_path / "rawframes.txt", "air drumming/a 300 7\n")
    assert find_clips(frames) == [
        Clip(tmp_path / "rawframes/air drumming/a", "7", frame_range=(0, 299))
    ]


def test_a_list_that_fits_two_folders_needs_a_root(tmp_path):
    touch(tmp_path, "small/a.mp4", "large/a.mp4")
    path = write(tmp_path / "list.txt", "a.mp4,hug\n")
    with pytest.raises(DataError, match=r"both .*large and .*small; give one as the root"):
        find_clips(path)
    assert find_clips(path, root=tmp_path / "small") == [Clip(tmp_path / "small/a.mp4", "hug")]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("list.txt", "a.mp4 1\nb.mp4 1 3\n", "line 2: .*one label, got 'b.mp4 1 3'"),
        ("list.txt", "a 12 163 1\n", "line 1: .*one label"),
        ("list.txt", "a.mp4\n", "line 1: .*one label"),
        ("list.txt", "\n", "found none"),
        ("hug_test_split1.txt", "a.avi 1 \n", "HMDB51"),
    ],
)
def test_an_unclear_list_is_refused(tmp_path, name, text, message):
    with pytest.raises(DataError, match=f"{name}.*{message}"):
        find_clips(write(tmp_path / name, text))


def test_the_table_of_kinetics(tmp_path):
    rows = [f"air drumming,{name},10,20,train,0" for name in ("-cut", "whole", "gone")]
    header = "label,youtube_id,time_start,time_end,split,is_cc"
    table = write(tmp_path / "annotations/train.csv", "\n".join([header, *rows]))
    with pytest.raises(DataError, match="expected its videos, such as -cut"):
        find_clips(table)
    touch(tmp_path, "train/-cut_000010_000020.mp4", "raw/air_drumming/whole.mkv")
    with pytest.warns(DataWarning, match=": gone$"):
        cut, whole = find_clips(table)
    assert (cut.path.name, cut.seconds) == ("-cut_000010_000020.mp4", Clip.seconds)
    assert (whole.path.name, whole.seconds, whole.label) == ("whole.mkv", (10, 20), "air drumming")
