"""What a clip is."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

SIDES = dict.fromkeys(("train", "training"), "train") | dict.fromkeys(
    ("test", "testing", "val", "valid", "validate", "validation", "dev", "eval", "evaluation"),
    "test",
)
# As in train, TrainSet, videos_train and train_256.
SIDE_NAME = re.compile(rf"(.*[-_ ])?({'|'.join(SIDES)})((?:set|data)?(?:[-_ ].*|\d*))")
WHOLE = (0, math.inf)
VIDEO_SUFFIX = (
    r"\.(?:3gp|asf|avi|dv|flv|gif|h26[45]|hevc|ivf|m2ts|m4v|mkv|mov|mp4|mpe?g|mts|mxf|nut|ogv|ts"
    r"|vob|webm|wmv|y4m)"
)


@dataclass(frozen=True)
class Clip:
    """A video, a folder of frames or an array of frames, or a segment of one.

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


def side_of(folder_name: str) -> str | None:
    """Gives "train" or "test" for a folder that is named like one side of a split."""
    match = SIDE_NAME.fullmatch(folder_name.lower())
    return SIDES[match[2]] if match else None
