"""What a clip is."""

import math
from dataclasses import dataclass
from pathlib import Path

SIDES = dict.fromkeys(("train", "training"), "train") | dict.fromkeys(
    ("test", "testing", "val", "valid", "validation"), "test"
)
WHOLE = (0, math.inf)


@dataclass(frozen=True)
class Clip:
    """A video file or a folder of frames, or a segment of one.

    Attributes:
        seconds: The segment's start and end, counted from the first frame.
        frame_range: Or its first and last frame, counted from 0.
        split: "train" or "test", if the data set says.
        group: Clips of one group, such as a person, stay on one side of a random split.
    """

    path: Path
    label: str = ""
    seconds: tuple[float, float] = WHOLE
    frame_range: tuple[float, float] = WHOLE
    split: str | None = None
    group: str | None = None

    def __str__(self) -> str:
        for (start, end), unit in ((self.seconds, "seconds"), (self.frame_range, "frames")):
            if (start, end) != WHOLE:
                return f"{self.path} ({unit} {start:g} to {end:g})"
        return str(self.path)
