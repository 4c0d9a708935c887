"""Draws the true frames above the predicted ones."""

from pathlib import Path

from matplotlib import colormaps
from matplotlib.figure import Figure
from torch import Tensor

from fastconvlstm.data.files import name_as_text
from training.saving import atomic_file

COLUMNS = 7
NO_DATA_COLOR = "0.75"


def draw(previous: Tensor, truth: Tensor, prediction: Tensor, title: str, path: Path) -> None:
    """Each tensor is (T, C, H, W). `previous` holds the frame before each true one."""
    previous, truth, prediction = (frames[-COLUMNS:] for frames in (previous, truth, prediction))
    prediction = prediction + 0 * truth  # No data where the truth has none.
    model_error, repeat_error = (
        (each - truth).abs().mean(1, True) for each in (prediction, previous)
    )
    known = truth[truth.isfinite()]
    levels = (known.min().item(), known.max().item()) if len(known) else (0, 1)
    error_levels = (0, 0.7 * repeat_error.nan_to_num().max().item() or 1)
    rows = {
        "Truth": (truth, "magma", levels),
        "Prediction": (prediction, "magma", levels),
        "Its error": (model_error, "Reds", error_levels),
        "Error of the\nlast frame": (repeat_error, "Reds", error_levels),
    }

    height = min(max(1.7 * truth.shape[2] / truth.shape[3], 1), 3)
    size = (max(1.7 * len(truth) + 0.6, 6), height * len(rows) + 0.6)
    figure = Figure(figsize=size, layout="constrained")
    figure.suptitle(name_as_text(title), parse_math=False)
    grid = figure.subplots(len(rows), len(truth), squeeze=False)
    for row, (label, (frames, colors, (low, high))) in zip(grid, rows.items(), strict=True):
        row[0].set_ylabel(label)
        for axes, frame in zip(row, frames, strict=True):
            if len(frame) != 3:  # Of several bands, the first is shown.
                scale = colormaps[colors].with_extremes(bad=NO_DATA_COLOR)
                axes.imshow(frame[0].numpy(), scale, vmin=low, vmax=high, interpolation="nearest")
            else:
                pixels = ((frame - low) / (high - low or 1)).nan_to_num(float(NO_DATA_COLOR))
                axes.imshow(pixels.clamp(0, 1).permute(1, 2, 0).numpy())
            axes.set(xticks=[], yticks=[])
    figure.supxlabel("Time runs to the right. Each prediction saw only earlier frames.", size=10)
    with atomic_file(path) as file:
        figure.savefig(file, format="png", dpi=100)
