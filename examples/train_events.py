"""Trains Do and Pustejovsky's event models on ECAT captures, and scores them on held-out ones.

    python examples/train_events.py --data ecat_learning/data --out runs/events
    python examples/train_events.py --data ecat_learning/data --out runs/paper \\
        --recipe paper --model all --repeats 5
"""

import argparse
import functools
import hashlib
import math
from collections.abc import Sequence
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import Tensor

from fastconvlstm.data import ecat, event_tuples
from fastconvlstm.data.event_tuples import SLOTS
from fastconvlstm.data.event_windows import EventWindows, mirror, swap_object_labels, swap_objects
from fastconvlstm.models import EventModel
from training import reports
from training.command_line import Recipes, number, parse_with_recipe, run_script, training_parser
from training.loop import Task, accelerator_for, cosine_decay, fit
from training.repeats import Metrics, run_repeats
from training.run_folder import METRICS, claim_folder
from training.saving import write_json

MODELS = ("baseline", "lstm-i", "lstm-w", "lstm-crf")
SLOT_METRICS = tuple(f"{slot.lower()}_accuracy" for slot in SLOTS)
RECIPES: Recipes = {
    "default": {
        "features": "relative",
        "hidden_size": 64,
        "dropout": 0.2,
        "only_valid": True,
        "augment": True,
        "optimizer": "adamw",
        "learning_rate": 4e-3,
        "batch_size": 64,
        "epochs": 8,
    },
    "paper": {
        "features": "raw",
        "hidden_size": 200,
        "dropout": 0.2,
        "only_valid": False,
        "augment": False,
        "optimizer": "sgd",
        "learning_rate": 0.5,
        "batch_size": 40,
        "epochs": 200,
    },
}


def parse_options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = training_parser(__doc__, RECIPES)
    add, switch = parser.add_argument, argparse.BooleanOptionalAction
    add("--model", choices=(*MODELS, "all"), default="lstm-crf")
    add("--epochs", type=number(int, 1))
    add("--features", choices=("relative", "raw"))
    add("--hidden-size", type=number(int, 1, 8192))
    add("--dropout", type=number(float, 0, 1))
    add("--optimizer", choices=("adamw", "sgd"))
    add("--only-valid", action=switch, help="decode to the best valid tuple")
    add("--augment", action=switch, help="mirror the scene, and jitter windows in time")
    add(
        "--validate",
        type=number(int, 1, 5),
        metavar="FOLD",
        help="for choosing settings: leave the test side alone, and hold out a fifth of the "
        "training side, another for each FOLD from 1 to 5",
    )
    return parse_with_recipe(parser, RECIPES, arguments)


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse_options(arguments)
    sides = ecat.split_captures(ecat.read_captures(options.data))
    if options.validate:
        sides = ecat.split_captures(sides[0], salt=1 + options.validate, fifths=4)
    training, held_out = (EventWindows(side) for side in sides)
    digest = hashlib.sha256()
    for tensor in (training.frames, training.labels, held_out.frames, held_out.labels):
        digest.update(tensor.numpy().tobytes())

    with (
        accelerator_for(options) as accelerator,
        claim_folder(accelerator, options, digest.hexdigest()),
    ):
        accelerator.print(f"{len(training)} windows to train on, {len(held_out)} held out.")
        results = {}
        for name in MODELS if options.model == "all" else (options.model,):
            results[name] = run_repeats(
                accelerator,
                options,
                options.out / name if options.model == "all" else options.out,
                functools.partial(train, accelerator, options, name, training, held_out),
                averaged=("accuracy", "invalid", *SLOT_METRICS),
            )
        if options.model == "all" and accelerator.is_main_process:
            headline = {name: results["lstm-crf"][name] for name in ("accuracy", "invalid")}
            write_json(options.out / METRICS, headline | {"models": results})
        accelerator.print(tables(results))


def train(
    accelerator: Accelerator,
    options: argparse.Namespace,
    name: str,
    training: EventWindows,
    held_out: EventWindows,
    folder: Path,
    seed: int,
) -> Metrics:
    if name == "baseline":
        history = None
        predictions = event_tuples.most_frequent(training.labels).expand_as(held_out.labels)
    else:
        task = make_task(options, name, training, held_out, accelerator.device)
        predictions, history = fit(accelerator, task, folder, seed)

    right = (predictions == held_out.labels).double()
    confusions = {
        slot: reports.confusion_matrix(held_out.labels[:, index], predictions[:, index], len(names))
        for index, (slot, names) in enumerate(SLOTS.items())
    }
    if accelerator.is_main_process:
        reports.plot_confusions(confusions, SLOTS, folder / "confusion.png")
        if history:
            reports.plot_curves(history, folder / "curves.png")
    return {
        "accuracy": tuple_accuracy(predictions, held_out.labels),
        "invalid": (~event_tuples.is_valid(predictions)).double().mean().item(),
        **dict(zip(SLOT_METRICS, right.mean(0).tolist(), strict=True)),
        "model": name,
        "held_out_windows": len(held_out),
        "cpu_seconds": history.cpu_seconds if history else 0.0,
        "confusion": confusions,
    }


def make_task(
    options: argparse.Namespace,
    name: str,
    training: EventWindows,
    held_out: EventWindows,
    device: torch.device,
) -> Task:
    model = EventModel(
        options.hidden_size,
        features=options.features,
        crf=name == "lstm-crf",
        only_valid=options.only_valid,
        dropout=options.dropout,
    )
    if options.recipe == "paper":
        for parameter in model.parameters():
            torch.nn.init.uniform_(parameter, -0.1, 0.1)

    def load_batch(indices: Tensor) -> tuple[Tensor, Tensor]:
        # An epoch has each window twice, the second time with the objects exchanged.
        swapped, indices = indices >= len(training), indices % len(training)
        windows, labels = (
            training.windows(indices, jitter=options.augment),
            training.labels[indices],
        )
        windows[swapped] = swap_objects(windows[swapped])
        labels[swapped] = swap_object_labels(labels[swapped])
        if options.augment:
            mirrored = torch.rand(len(indices)) < 0.5
            windows[mirrored] = mirror(windows[mirrored])
        return windows, labels

    sample_count = 2 * len(training)
    if options.features == "relative":
        model.standardize_by(load_batch(torch.arange(sample_count))[0])
    model.to(device)
    steps = math.ceil(options.epochs * sample_count / options.batch_size)
    return Task(
        model=model,
        optimizer=(
            torch.optim.SGD(model.parameters())
            if options.optimizer == "sgd"
            else torch.optim.AdamW(model.parameters(), weight_decay=0.1, fused=True)
        ),
        steps=steps,
        sample_count=sample_count,
        batch_size=options.batch_size,
        load_batch=load_batch,
        loss=model.loss,
        learning_rate=cosine_decay(options.learning_rate, steps),
        held_out_count=len(held_out),
        held_out_batch_size=256,
        predict=lambda indices: model.decode(held_out.windows(indices).to(device)),
        accuracy=lambda predictions: tuple_accuracy(predictions, held_out.labels),
        evaluate_every=max(math.ceil(steps / 8), 100),
        clip_groups=model.slot_parameters() if name == "lstm-i" else [list(model.parameters())],
    )


def tuple_accuracy(predictions: Tensor, labels: Tensor) -> float:
    return (predictions == labels).all(1).double().mean().item()


def tables(results: dict[str, Metrics]) -> str:
    """The paper's two tables: whole tuples, and slot by slot."""
    lines = []
    for columns in (
        {"Whole tuple right": "accuracy", "Invalid": "invalid"},
        dict(zip(SLOTS, SLOT_METRICS, strict=True)),
    ):
        lines += ["", f"{'%':<10}" + "".join(f"{title:>19}" for title in columns)]
        for name, metrics in results.items():
            cells = (
                reports.percent(metrics[key], metrics.get(f"{key}_std")) for key in columns.values()
            )
            lines.append(f"{name:<10}" + "".join(f"{cell:>19}" for cell in cells))
    return "\n".join(lines)


if __name__ == "__main__":
    run_script(main)
