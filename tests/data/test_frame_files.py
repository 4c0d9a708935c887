import numpy as np
import pytest

from fastconvlstm.data.files import DataError, DataWarning
from fastconvlstm.data.frame_files import frame_clips, frame_paths
from tests.data.samples import touch


def touch_images(folder, stems):
    names = [f"{stem}.png" for stem in stems.split(",")]
    touch(folder, *names)
    return names


@pytest.mark.parametrize(
    "stems",
    [
        "0.0,0.05,0.25,0.5,1,1.5,10.125",
        "t=0.25s,t=0.5s,t=2.0s",
        "cam1.1,cam1.2,cam1.9,cam1.10,cam1.11",
        "frame.1,frame.2,frame.10",
        "frame-1,frame-2,frame-10",
        "t_-10,t_-2,t_0,t_1",
        "1305031102.9,1305031102.975304,1305031103.011304",
        "1305031102_999,1305031102_1000,1305031103_5",
        "2020-12-31T23-55,2021-01-01T00-00,2021-01-01T00-05",
        "20150515_2355_rain,20150516_0000_rain,20150516_0005_rain",
        "09h59m,10h00m,10h01m",
        "30.01.2020,31.01.2020",
        "9_wave,10_hug,11_a3f9",
        "cam2_frame9_0.36,cam2_frame10_0.4",
        "a,b,c",
    ],
)
def test_frames_come_in_the_order_of_time(tmp_path, stems):
    names = touch_images(tmp_path, stems)
    assert [path.name for path in frame_paths(tmp_path)] == names


@pytest.mark.parametrize(
    "stems",
    [
        "left_1,left_2,right_1,right_2",
        "1_rgb,1_depth,2_rgb,2_depth",
        "cam1_001,cam1_002,cam2_001,cam2_002",
        "cam01_01,cam01_02,cam02_01",
        "20200101_B04,20200101_B08,20200102_B04",
        "1,2,2 (1)",
        "1,01,2",
        "01Feb2020,01Jan2020",
    ],
)
def test_several_series_are_refused(tmp_path, stems):
    touch_images(tmp_path, stems)
    with pytest.raises(DataError, match=r"one numbered series of frames, got both .*png and"):
        frame_paths(tmp_path)


def test_a_frame_in_two_formats_or_a_date_in_an_unknown_order_is_refused(tmp_path):
    touch(tmp_path, "a/1.jpg", "a/1.png", "b/01-02-2020.png", "b/02-01-2020.png")
    with pytest.raises(DataError, match=r"both 1\.jpg and 1\.png"):
        frame_paths(tmp_path / "a")
    with pytest.raises(DataError, match="a date with the year first"):
        frame_paths(tmp_path / "b")


def test_optical_flow_beside_the_frames_is_skipped(tmp_path):
    touch_images(tmp_path, "img_1,img_2,flow_x_1,flow_y_1")
    with pytest.warns(DataWarning, match="flow_x"):
        assert [path.stem for path in frame_paths(tmp_path)] == ["img_1", "img_2"]


def test_arrays_are_clips_or_frames_by_their_shape(tmp_path):
    touch(tmp_path, "clips/notes.txt", "frames/1.npy")
    for number in (10, 9):
        np.save(tmp_path / f"clips/{number}.npy", np.zeros((8, 16, 16)))
    np.save(tmp_path / "frames/1.npy", np.zeros((3, 16, 16)))
    with pytest.warns(DataWarning, match=r"clips/notes\.txt"):
        found = [path.relative_to(tmp_path).as_posix() for path in frame_clips(tmp_path)]
    assert found == ["clips/9.npy", "clips/10.npy", "frames"]
