"""Small runs of the papers' scripts."""

import json

import torch
import train_events
import train_interactions

SMALL_EVENTS = "--hidden-size 8 --batch-size 15 --epochs 2 --learning-rate 0.02"
SMALL_VIDEO = (
    "--backbone test_resnet --backbone-weights random --backbone-stage 1 --frames 5 "
    "--frame-size 32 32 --hidden-channels 8 --batch-size 6 --iterations 3"
)


def command_line(data, out, options):
    return ["--data", str(data), "--out", str(out), "--cpu", *options.split()]


def run_events(data, out, options=""):
    train_events.main(command_line(data, out, f"{SMALL_EVENTS} {options}"))
    return metrics_of(out)


def run_video(data, out, options=""):
    train_interactions.main(command_line(data, out, f"{SMALL_VIDEO} {options}"))
    return metrics_of(out)


def metrics_of(out):
    return json.loads((out / "metrics.json").read_text())


def checkpoint_in(out):
    return torch.load(out / "checkpoint.pt", weights_only=True)


def losses_in(out):
    return torch.tensor(checkpoint_in(out)["training"]["history"]["losses"])
