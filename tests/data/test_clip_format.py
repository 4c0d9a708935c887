import pytest
import torch
from torchvision.transforms.v2.functional import ten_crop

from fastconvlstm.data.clip_format import ClipFormat


def test_the_papers_views_are_torchvisions_ten_crops():
    frames = torch.randint(256, (2, 3, 256, 340), dtype=torch.uint8)
    views = ClipFormat().views(frames)
    assert len(views) == 10
    for crop in ten_crop(frames, [224, 224]):
        assert any(torch.equal(crop, view) for view in views)


def test_random_views_have_the_papers_sizes_and_are_alike_for_all_frames():
    rows, columns = torch.meshgrid(torch.arange(256), torch.arange(340) // 2, indexing="ij")
    frames = torch.stack([rows, columns, rows]).to(torch.uint8).expand(2, -1, -1, -1)
    sides, mirrored = set(), set()
    for _ in range(40):
        view = ClipFormat().random_view(frames)
        assert view.shape == (2, 3, 224, 224)
        assert torch.equal(view[0], view[1])
        sides.add(int(view[0, 0].max()) - int(view[0, 0].min()) + 1)
        mirrored.add(bool(view[0, 1, 0, 0] > view[0, 1, 0, -1]))
    assert sides == {256, 224, 192, 168}
    assert mirrored == {False, True}


def test_whole_unmirrored_frames_are_left_alone():
    frames = torch.randint(256, (2, 3, 8, 12), dtype=torch.uint8)
    clip_format = ClipFormat(2, (8, 12), None, mirror=False)
    for view in [*clip_format.views(frames), *(clip_format.random_view(frames) for _ in range(9))]:
        assert torch.equal(view, frames)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"frame_size": (100, 340)}, "crop_size"),
        ({"frame_size": (0, 340), "crop_size": None}, "frame_size"),
        ({"frames": 0}, "frames"),
    ],
)
def test_bad_sizes_are_named(options, name):
    with pytest.raises(ValueError, match=f"{name}: expected"):
        ClipFormat(**options)
