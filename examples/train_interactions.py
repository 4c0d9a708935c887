"""Trains Sudhakaran and Lanz's video classifier on your clips, and scores it on held-out ones.

    python examples/train_interactions.py --data clips --out runs/clips
    python examples/train_interactions.py --data jpl --out runs/jpl --recipe paper --repeats 10

--data is a folder for each class (of videos, or of folders of frames), a folder of videos named
<set>_<class>, a CSV file with the columns path and label, or a list of UCF101, Kinetics or
mmaction2.
"""

import argparse
import dataclasses
import functools
import hashlib
import math
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import Tensor

from fastconvlstm.data.clip_format import ClipFormat
from fastconvlstm.data.clip_lists import class_names, find_clips, split_clips
from fastconvlstm.data.clips import Clip
from fastconvlstm.models import InteractionModel
from training import reports
from training.clip_cache import FeatureCache, FrameCache, cache_folder, files_of
from training.command_line import (
    Recipes,
    UsageError,
    number,
    parse_with_recipe,
    run_script,
    training_parser,
)
from training.loop import Task, accelerator_for, cosine_decay, fit
from training.repeats import Metrics, run_repeats
from training.run_folder import claim_folder

RECIPES: Recipes = {
    "default": {
        "backbone": "resnet18",
        "backbone_stage": -2,
        "fine_tune": False,
        "differences": True,
        "frames": 32,
        "frame_size": (112, 144),
        "crop_size": 0,
        "hidden_channels": 32,
        "dropout": 0.3,
        "optimizer": "adamw",
        "learning_rate": 1e-3,
        "batch_size": 12,
        "iterations": 150,
        "held_out": 0.25,
    },
    "paper": {
        "backbone": "alexnet",
        "backbone_stage": -1,
        "fine_tune": True,
        "differences": False,
        "frames": 20,
        "frame_size": (256, 340),
        "crop_size": 224,
        "hidden_channels": 256,
        "dropout": 0.0,
        "optimizer": "rmsprop",
        "learning_rate": 1e-5,
        "batch_size": 12,
        "iterations": 10_000,
        "held_out": 0.5,
    },
}


def parse_options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = training_parser(__doc__, RECIPES)
    add, switch = parser.add_argument, argparse.BooleanOptionalAction
    add("--test-data", type=Path, help="a second folder or list, to hold out")
    add("--root", type=Path, help="the folder that a list's paths start from")
    add("--model", choices=("convlstm", "lrcn"), default="convlstm")
    add("--iterations", type=number(int, 1))
    add("--backbone", help="alexnet, or a model of timm")
    add("--backbone-weights", default="imagenet", help="imagenet, a file, or random")
    add("--backbone-stage", type=int, help="which stage of a timm model gives the maps")
    add("--fine-tune", action=switch, help="train the backbone too; if not, it runs once a clip")
    add("--differences", action=switch, help="look at differences of frames, not at frames")
    add("--mirror", action=switch, default=True, help="turn off if left and right are classes")
    add("--frames", type=number(int, 3, 1000), help="taken from each clip")
    add("--frame-size", type=number(int, 16, 2048), nargs=2, metavar=("HEIGHT", "WIDTH"))
    add("--crop-size", type=number(int, 0), help="0 for whole frames")
    add("--hidden-channels", type=number(int, 1, 4096))
    add("--dropout", type=number(float, 0, 1))
    add("--optimizer", choices=("adamw", "rmsprop"), help="rmsprop keeps a fixed rate")
    add("--held-out", type=number(float, 0, 1), help="the share, unless the data has a split")
    add("--cache", type=Path, help="a folder to keep decoded frames and features for later runs")
    options = parse_with_recipe(parser, RECIPES, arguments)
    if options.crop_size > min(options.frame_size):
        parser.error(f"--crop-size {options.crop_size} does not fit --frame-size")
    return options


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse_options(arguments)
    clips = find_clips(options.data, test=options.test_data, root=options.root)
    for seed in range(options.seed, options.seed + options.repeats):
        split_clips(clips, seed, options.held_out)  # an impossible split stops the run now
    clip_format = ClipFormat(
        options.frames, tuple(options.frame_size), options.crop_size or None, options.mirror
    )
    listing = [
        (dataclasses.replace(clip, path=Path(clip.path.name)), [f.st_size for f in files_of(clip)])
        for clip in clips
    ]
    with (
        accelerator_for(options) as accelerator,
        claim_folder(accelerator, options, hashlib.sha256(ascii(listing).encode()).hexdigest()),
        cache_folder(accelerator, options.cache, options.out) as cache,
    ):
        accelerator.print(f"{len(clips)} clips in {len(class_names(clips))} classes.")
        run = functools.partial(train, accelerator, options, clips, clip_format, cache)
        metrics = run_repeats(accelerator, options, options.out, run, averaged=("accuracy",))
        accuracy = reports.percent(metrics["accuracy"], metrics.get("accuracy_std"))
        accelerator.print(f"{options.model}: {accuracy} % of held-out clips right.")


def train(
    accelerator: Accelerator,
    options: argparse.Namespace,
    clips: list[Clip],
    clip_format: ClipFormat,
    cache: Path,
    folder: Path,
    seed: int,
) -> Metrics:
    classes = class_names(clips)
    training, held_out = split_clips(clips, seed, options.held_out)
    # The model comes first: missing weights should not be found out after minutes of decoding.
    model = build_model(options, classes, clip_format).to(accelerator.device)
    frames = FrameCache(accelerator, cache, clips, clip_format)
    if paces := list(filter(None, map(frames.seconds, training))):
        model.clip_format = dataclasses.replace(clip_format, frame_seconds=statistics.median(paces))
    inputs = (from_frames if options.fine_tune else from_features)(
        accelerator, model, frames, training
    )
    training_labels, labels = (
        torch.tensor([classes.index(clip.label) for clip in side]) for side in (training, held_out)
    )

    def accuracy(predictions: Tensor) -> float:
        return (predictions == labels).double().mean().item()

    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    is_adamw = options.optimizer == "adamw"
    task = Task(
        model=model,
        optimizer=(
            torch.optim.AdamW(trained, weight_decay=0.05, fused=True)
            if is_adamw
            else torch.optim.RMSprop(trained)
        ),
        steps=options.iterations,
        sample_count=len(training),
        batch_size=options.batch_size,
        load_batch=lambda indices: (
            inputs.draw([training[index] for index in indices]),
            training_labels[indices],
        ),
        loss=lambda batch, truth: F.cross_entropy(inputs.scores(batch).float(), truth),
        learning_rate=(
            cosine_decay(options.learning_rate, options.iterations, options.iterations // 20)
            if is_adamw
            else lambda step: options.learning_rate
        ),
        held_out_count=len(held_out),
        held_out_batch_size=1,
        predict=lambda indices: inputs.probabilities(held_out[indices[0]]).argmax()[None],
        accuracy=accuracy,
        evaluate_every=max(math.ceil(options.iterations / 10), 50),
        clip_groups=[trained] if is_adamw else [],
    )
    predictions, history = fit(accelerator, task, folder, seed)

    confusion = reports.confusion_matrix(labels, predictions, len(classes))
    if accelerator.is_main_process:
        reports.plot_curves(history, folder / "curves.png")
        title = options.model
        reports.plot_confusions({title: confusion}, {title: classes}, folder / "confusion.png")
    return {
        "accuracy": accuracy(predictions),
        "model": options.model,
        "classes": classes,
        "confusion": confusion,
        "cpu_seconds": history.cpu_seconds,
        "held_out": [
            {"clip": str(clip), "label": clip.label, "predicted": classes[predicted]}
            for clip, predicted in zip(held_out, predictions.tolist(), strict=True)
        ],
    }


def build_model(
    options: argparse.Namespace, classes: list[str], clip_format: ClipFormat
) -> InteractionModel:
    weights = None if options.backbone_weights == "random" else options.backbone_weights
    try:
        return InteractionModel(
            classes,
            options.backbone,
            backbone_weights=weights,
            backbone_stage=options.backbone_stage,
            head=options.model,
            hidden_channels=options.hidden_channels,
            differences=options.differences,
            dropout=options.dropout,
            clip_format=clip_format,
        )
    except ValueError as error:
        raise UsageError(error) from None


class Inputs(NamedTuple):
    draw: Callable[[list[Clip]], Tensor]  # an augmented batch
    scores: Callable[[Tensor], Tensor]  # of such a batch
    probabilities: Callable[[Clip], Tensor]  # averaged over a clip's views


def from_frames(
    accelerator: Accelerator, model: InteractionModel, frames: FrameCache, training: list[Clip]
) -> Inputs:
    """The whole network learns, from random crops."""
    model.standardize_inputs_by(map(frames.frames, training))

    def on_device(clip: Clip) -> Tensor:
        return frames.frames(clip).to(accelerator.device)

    return Inputs(
        lambda clips: torch.stack([model.clip_format.random_view(on_device(c)) for c in clips]),
        model,
        lambda clip: model.predict(on_device(clip)),
    )


def from_features(
    accelerator: Accelerator, model: InteractionModel, frames: FrameCache, training: list[Clip]
) -> Inputs:
    """The backbone is frozen, so it runs once for each view of a clip and not at every step."""
    model.backbone.requires_grad_(False)
    features = FeatureCache(accelerator, frames, model)
    model.standardize_features_by(features.views(clip).flatten(0, 1) for clip in training)

    def draw(clips: list[Clip]) -> Tensor:
        # Stretches of 70% or more of a clip make up for the random crops that a cache rules out.
        every = [features.views(clip) for clip in clips]
        views, steps = every[0].shape[:2]
        length = int(torch.randint(max(round(0.7 * steps), 2), steps + 1, ()))
        return torch.stack(
            [
                each[torch.randint(views, ())].narrow(
                    0, torch.randint(steps - length + 1, ()), length
                )
                for each in every
            ]
        )

    def probabilities(clip: Clip) -> Tensor:
        scores = model.classify(features.views(clip).to(accelerator.device))
        return scores.float().softmax(-1).mean(0)

    return Inputs(draw, model.classify, probabilities)


if __name__ == "__main__":
    run_script(main)
