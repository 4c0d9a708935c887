"""Writes the Weizmann silhouettes as H.264 files, and a CSV file for train_interactions.py.

    python examples/weizmann_to_videos.py original_masks.mat weizmann

The data is from Blank, Gorelick, Shechtman, Irani and Basri, "Actions as Space-Time Shapes".
Reading it needs scipy.
"""

import csv
import io
from collections.abc import Sequence
from pathlib import Path

import av
import numpy as np
from scipy.io import loadmat

from training.command_line import UsageError, run_script, script_parser
from training.saving import atomic_file


def main(arguments: Sequence[str] | None = None) -> None:
    parser = script_parser(__doc__)
    parser.add_argument("masks", help="the .mat file that holds original_masks")
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--test", nargs="+", metavar="PERSON", help="fixes who is held out")
    options = parser.parse_args(arguments)
    clips = read_masks(options.masks)
    people = {name.partition("_")[0] for name in clips}
    if unknown := set(options.test or ()) - people:
        raise UsageError(f"--test: expected some of {sorted(people)}, got {sorted(unknown)}")
    options.out.mkdir(parents=True)
    rows = [("path", "label", "group", "split")]
    for name, masks in clips.items():
        person, action = name.split("_")
        # run1 and run2 are two takes of one action, but wave1 and wave2 use one hand and two.
        label = action if action.startswith("wave") else action.rstrip("12")
        (options.out / label).mkdir(exist_ok=True)
        write_video(options.out / label / f"{name}.mp4", np.moveaxis(masks > 0, -1, 0))
        split = ("test" if person in options.test else "train") if options.test else ""
        rows.append((f"{label}/{name}.mp4", label, person, split))
    csv.writer(table := io.StringIO()).writerows(rows)
    with atomic_file(options.out / "clips.csv") as file:
        file.write(table.getvalue().encode())


def read_masks(path: str) -> dict[str, np.ndarray]:
    """Each clip is (H, W, T), under the name <person>_<action>."""
    try:
        return loadmat(path, simplify_cells=True)["original_masks"]
    except Exception as error:  # scipy raises many kinds, depending on where a file is broken
        raise UsageError(f"{path}: expected a .mat file with original_masks: {error!r}") from None


def write_video(path: Path, masks: np.ndarray) -> None:
    with atomic_file(path) as file, av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=25, options={"threads": "1"})
        stream.codec_context.height, stream.codec_context.width = masks.shape[1:]
        for mask in masks:
            image = np.ascontiguousarray(mask, dtype=np.uint8) * 255
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, format="gray")))
        container.mux(stream.encode())


if __name__ == "__main__":
    run_script(main)
