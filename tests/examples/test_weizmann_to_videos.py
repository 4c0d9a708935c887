import numpy as np
import pytest
import weizmann_to_videos
from scipy.io import savemat

from fastconvlstm.data.clip_lists import find_clips
from training.command_line import UsageError


@pytest.fixture
def masks(tmp_path):
    clips = dict.fromkeys(["ann_run1", "ann_wave2", "bob_run"], np.ones((16, 16, 3)))
    savemat(tmp_path / "masks.mat", {"original_masks": clips})
    return str(tmp_path / "masks.mat")


def test_the_table_lists_each_clip_with_its_side(masks, tmp_path):
    weizmann_to_videos.main([masks, str(tmp_path / "out"), "--test", "bob"])
    clips = find_clips(tmp_path / "out" / "clips.csv")
    rows = [(clip.label, clip.split) for clip in clips if clip.path.exists()]
    assert rows == [("run", "train"), ("wave2", "train"), ("run", "test")]


def test_an_unknown_person_or_another_file_is_refused(masks, tmp_path):
    with pytest.raises(UsageError, match=r"--test: expected some of \['ann', 'bob'\], got \['Bob"):
        weizmann_to_videos.main([masks, str(tmp_path / "out"), "--test", "Bob"])
    with pytest.raises(UsageError, match=r"expected a \.mat file"):
        weizmann_to_videos.main([__file__, str(tmp_path / "out")])
    assert not (tmp_path / "out").exists()
