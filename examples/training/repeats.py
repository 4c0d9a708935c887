"""Runs a training once for each seed, skipping what is finished, and sums the results up."""

import argparse
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list

from training.run_folder import METRICS, read_json
from training.saving import write_json

Metrics = dict[str, Any]


def run_repeats(
    accelerator: Accelerator,
    options: argparse.Namespace,
    folder: Path,
    train: Callable[[Path, int], Metrics],
    averaged: Sequence[str],
) -> Metrics:
    """Calls ``train(folder, seed)`` and writes its metrics. Several seeds get a subfolder each.

    Their summary has the mean of each metric in `averaged`, and its sample standard deviation as
    ``<name>_std``.
    """
    if options.repeats == 1:
        return _run_once(accelerator, folder, options.seed, train)
    seeds = range(options.seed, options.seed + options.repeats)
    runs = [_run_once(accelerator, folder / f"seed-{seed}", seed, train) for seed in seeds]
    summary: Metrics = {}
    for name in averaged:
        summary[name] = statistics.fmean(run[name] for run in runs)
        summary[f"{name}_std"] = statistics.stdev(run[name] for run in runs)
    summary["runs"] = runs
    if accelerator.is_main_process:
        write_json(folder / METRICS, summary)
    return summary


def _run_once(
    accelerator: Accelerator, folder: Path, seed: int, train: Callable[[Path, int], Metrics]
) -> Metrics:
    folder.mkdir(parents=True, exist_ok=True)
    # The metrics are written last, so they mark a finished run.
    finished = read_json(folder / METRICS) if (folder / METRICS).exists() else None
    if finished := broadcast_object_list([finished])[0]:
        accelerator.print(f"{folder} is finished, and stays as it is.")
        return finished
    torch.manual_seed(seed)
    metrics = train(folder, seed) | {"seed": seed}
    if accelerator.is_main_process:
        write_json(folder / METRICS, metrics)
    return metrics
