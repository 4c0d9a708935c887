import pytest
import torch

from fastconvlstm.data.ecat import Capture
from fastconvlstm.data.event_tuples import is_valid, sentence, valid_tuples
from fastconvlstm.data.event_windows import EventWindows, mirror, swap_object_labels, swap_objects


def numbered_capture(first, frames):
    values = torch.arange(first, first + frames).float()[:, None].expand(-1, 63)
    return Capture("file", str(first), values, torch.zeros((frames - 15) // 5, 5).long())


def test_windows_are_those_of_the_captures_and_jitter_stays_inside_them():
    captures = [numbered_capture(0, 25), numbered_capture(100, 20)]
    samples, indices = EventWindows(captures), torch.arange(3)
    plain = samples.windows(indices)
    assert torch.equal(plain, torch.cat([capture.windows() for capture in captures]))
    jittered = torch.stack([samples.windows(indices, jitter=True) for _ in range(50)])
    assert 2 <= (jittered - plain).abs().max() <= 4
    assert (jittered.diff(dim=2) >= 0).all()


def test_swapping_exchanges_the_objects_in_coordinates_and_labels():
    assert swap_objects(torch.arange(63)).tolist() == [*range(39), *range(51, 63), *range(39, 51)]
    assert swap_object_labels(torch.tensor([1, 3, 2, 2, 3])).tolist() == [1, 2, 3, 2, 3]


def test_the_mirror_exchanges_the_arms_and_is_its_own_inverse():
    windows = torch.randn(2, 20, 63)
    assert torch.equal(mirror(windows)[..., 3:6], windows[..., 21:24] * torch.tensor([-1, 1, 1]))
    assert torch.equal(mirror(mirror(windows)), windows)


@pytest.mark.parametrize(
    ("event", "valid", "words"),
    [
        ((1, 3, 2, 2, 2), True, "The performer pulls object 2 from object 1."),
        ((2, 0, 0, 3, 0), True, "Object 1 rolls."),
        ((0, 0, 0, 0, 0), True, "Nothing happens."),
        ((1, 0, 0, 0, 0), False, "The performer (no verb)."),
        ((2, 2, 0, 1, 0), False, "Object 1 pushes object 1."),
        ((1, 2, 0, 1, 3), False, "The performer pushes object 1 to."),
    ],
)
def test_validity_and_wording(event, valid, words):
    assert is_valid(torch.tensor(event)) == valid
    assert sentence(event) == words


def test_305_tuples_are_valid():
    assert valid_tuples().shape == (305, 5)
