"""Labelled windows of ECAT captures, and the changes that leave an event what it is."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastconvlstm.data.ecat import CORNERS, JOINTS, WINDOW_FRAMES, WINDOW_STRIDE, Capture
from fastconvlstm.data.event_tuples import VERB
from fastconvlstm.data.files import DataError


class EventWindows:
    """Every window of some captures, with its label.

    Attributes:
        labels: (windows, 5).

    Example:
        >>> capture = Capture("push", "take1", torch.rand(25, 63), torch.zeros(2, 5).long())
        >>> EventWindows([capture]).windows(torch.arange(2)).shape
        torch.Size([2, 20, 63])
    """

    def __init__(self, captures: Sequence[Capture]) -> None:
        labels, spans, first = [], [], 0
        for capture in captures:
            if capture.labels is None:
                raise DataError(
                    f"{capture.source}, session {capture.name!r}: expected events, found none"
                )
            labels.append(capture.labels)
            last = first + len(capture.frames) - 1
            spans += [(first + WINDOW_STRIDE * i, first, last) for i in range(len(capture.labels))]
            first = last + 1
        if not spans:
            raise DataError(
                f"expected a capture of at least {WINDOW_FRAMES} frames on each side of the "
                "split, found none"
            )
        self.frames = torch.cat([capture.frames for capture in captures])
        self.labels = torch.cat(labels)
        self._start, self._first, self._last = torch.tensor(spans).T[..., None]

    def __len__(self) -> int:
        return len(self.labels)

    def windows(self, indices: Tensor, *, jitter: bool = False) -> Tensor:
        """(len(indices), 20, 63). `jitter` shifts and stretches each a little in time."""
        offsets = torch.arange(WINDOW_FRAMES)
        if jitter:
            shift, stretch = torch.empty(2, len(indices), 1).uniform_(-1, 1)
            middle = (WINDOW_FRAMES - 1) / 2
            moved = shift * WINDOW_STRIDE / 2 + stretch * 0.2 * (offsets - middle)
            offsets = offsets + moved.round().long()
        rows = (self._start[indices] + offsets).clamp(self._first[indices], self._last[indices])
        return self.frames[rows]


def swap_objects(windows: Tensor) -> Tensor:
    """Exchanges the two objects' coordinates in `windows` (..., 63)."""
    body, first, second = windows.split([3 * JOINTS, 3 * CORNERS, 3 * CORNERS], dim=-1)
    return torch.cat([body, second, first], dim=-1)


def swap_object_labels(tuples: Tensor) -> Tensor:
    """Exchanges the two objects in `tuples` (..., 5)."""
    entities = tuples.new_tensor([0, 1, 3, 2])[tuples[..., :VERB]]
    return torch.cat([entities, tuples[..., VERB:]], dim=-1)


def mirror(windows: Tensor) -> Tensor:
    """The scene in a mirror: x changes sign, the arms change places, corners keep their turn."""
    arms = [0, *range(7, 13), *range(1, 7)]
    corners = [JOINTS + first + corner for first in (0, CORNERS) for corner in (3, 2, 1, 0)]
    points = windows.unflatten(-1, (-1, 3))[..., arms + corners, :]
    return (points * windows.new_tensor([-1, 1, 1])).flatten(-2)
