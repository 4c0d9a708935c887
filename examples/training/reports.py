"""What a run leaves for people to look at."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from torch import Tensor

from training.loop import History
from training.saving import atomic_file


def confusion_matrix(labels: Tensor, predictions: Tensor, classes: int) -> list[list[int]]:
    """Counts, with a row for each true class and a column for each predicted one."""
    cells = (labels * classes + predictions).bincount(minlength=classes * classes)
    return cells.view(classes, classes).tolist()


def plot_curves(history: History, path: Path) -> None:
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    loss_axes, accuracy_axes = figure.subplots(1, 2)
    steps = np.arange(1, len(history.losses) + 1)
    span = max(len(steps) // 50, 1)
    smoothed = np.convolve(history.losses, np.full(span, 1 / span), mode="valid")
    loss_axes.plot(steps, history.losses, color="C0", alpha=0.25)
    loss_axes.plot(steps[span - 1 :], smoothed, color="C0")
    loss_axes.set(xlabel="step", ylabel="training loss", ylim=(0, None))
    accuracy_axes.plot(*zip(*history.accuracies, strict=True), marker="o")
    accuracy_axes.set(xlabel="step", ylabel="held-out accuracy", xlim=(0, None), ylim=(0, 1.02))
    _save(figure, path)


def plot_confusions(
    matrices: Mapping[str, list[list[int]]], names: Mapping[str, Sequence[str]], path: Path
) -> None:
    """Draws confusion matrices side by side. Both mappings go by a matrix's title."""
    side = min(2.5 + 0.3 * max(map(len, matrices.values())), 30)
    figure = Figure(figsize=(side * len(matrices), side), layout="constrained")
    panels = figure.subplots(1, len(matrices), squeeze=False)[0]
    for axes, (title, matrix) in zip(panels, matrices.items(), strict=True):
        counts = np.array(matrix)
        shares = counts / counts.sum(1, keepdims=True).clip(min=1)
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        # Class names are the user's text: a dollar sign in one must not start a formula.
        axes.set_xticks(range(len(counts)), names[title], rotation=90, parse_math=False)
        axes.set_yticks(range(len(counts)), names[title], parse_math=False)
        axes.set(title=title, xlabel="predicted", ylabel="true")
        for row, column in zip(*counts.nonzero(), strict=True):
            color = "white" if shares[row, column] > 0.5 else "black"
            axes.text(column, row, counts[row, column], ha="center", va="center", color=color)
    _save(figure, path)


def percent(mean: float, std: float | None = None) -> str:
    return f"{100 * mean:.1f}" + ("" if std is None else f" +- {100 * std:.1f}")


def _save(figure: Figure, path: Path) -> None:
    with atomic_file(path) as file:
        figure.savefig(file, format="png", dpi=110)
