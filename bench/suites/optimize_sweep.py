"""Seeded random convolutions and image classifiers, to find any that `optimize` slows down."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from bench.models import optimized
from bench.models.networks import classifier
from bench.registry import TRAINING, Settings, Suite, Workload
from bench.sweeps import (
    draw_channels,
    draw_kernel,
    draw_size,
    draw_workloads,
    log_uniform,
    tables_by_kind,
)

AXES = {"conv1d": 1, "conv2d": 2, "conv3d": 3}
TURNS = ("conv2d", "conv1d", "conv2d", "classifier", "conv2d", "conv3d")
# With the time of a 224x224 image, roughly, in GFLOP of a dense convolution.
CLASSIFIERS = {
    "torchvision/densenet121": 9,
    "torchvision/mobilenet_v2": 3,
    "torchvision/resnet34": 8,
    "torchvision/resnet50": 10,
    "torchvision/shufflenet_v2_x1_0": 2,
    "torchvision/squeezenet1_1": 2,
    "timm/convnext_atto": 3,
    "timm/dla34": 7,
    "timm/efficientnet_b0": 4,
    "timm/ese_vovnet19b_dw": 4,
    "timm/hrnet_w18_small": 5,
    "timm/mobilevit_xxs": 3,
    "timm/regnety_008": 3,
    "timm/repvgg_a0": 4,
    "timm/resnet18d": 5,
    "timm/tf_efficientnetv2_b0": 4,
}
CLASSIFIER_ALLOWANCE = 4  # Times the cap on a call's work, under which few would fit.


@dataclass(frozen=True)
class Case(optimized.Case):
    """Both contenders get the same memory format, so that only `optimize` differs."""

    channels_last: bool = False
    gflop: float = 0.0


def draw_classifier(generator: random.Random) -> Case:
    name, channels_last = generator.choice(list(CLASSIFIERS)), generator.random() < 0.5
    batch, side = log_uniform(generator, 1, 8), 32 * log_uniform(generator, 2, 8)
    return Case(
        partial(classifier, name),
        (batch, 3, side, side),
        f"{name} B={batch} {side}x{side}{', channels-last' * channels_last}",
        stays_in_eval=True,
        channels_last=channels_last,
        gflop=CLASSIFIERS[name] * (batch * (side / 224) ** 2 + 0.1) / CLASSIFIER_ALLOWANCE,
    )


def draw_convolution(generator: random.Random, axes: int) -> Case:
    def seldom(*values: Any) -> Any:
        return generator.choice(values) if generator.random() < 0.15 else None

    batch, kernel = log_uniform(generator, 1, 64), draw_kernel(generator, axes)
    channels, filters = draw_channels(generator, 1), draw_channels(generator, 1)
    size = [max(side, 2 * kernel) for side in draw_size(generator, axes)]
    unusual = {
        "stride": seldom(2),
        "dilation": seldom(2),
        "padding": seldom("valid"),
        "padding_mode": seldom("reflect", "replicate", "circular"),
        "groups": seldom(math.gcd(channels, filters)),
    }
    options = {name: value for name, value in unusual.items() if value}
    channels_last = axes > 1 and generator.random() < 0.5
    words = [f"B={batch} C={channels}>{filters} {'x'.join(map(str, size))} k={kernel}"]
    words += [f"{name}={value}" for name, value in options.items()] + [
        "channels-last"
    ] * channels_last
    options.setdefault("padding", kernel // 2)
    # Loading a weight costs about 30 positions, and storing an output about 100 taps.
    flops = 2 * (batch * math.prod(size) + 30) * (channels * kernel**axes + 100) * filters
    return Case(
        partial(getattr(nn, f"Conv{axes}d"), channels, filters, kernel, **options),
        (batch, channels, *size),
        ", ".join(words),
        is_layer=True,
        channels_last=channels_last,
        gflop=flops / 1e9,
    )


def draw_case(generator: random.Random, kind: str, device: str) -> Case:
    return draw_convolution(generator, AXES[kind]) if kind in AXES else draw_classifier(generator)


def workloads(settings: Settings) -> Iterator[Workload]:
    return draw_workloads(
        settings,
        TURNS,
        draw_case,
        lambda case, mode: case.gflop * (3 if mode == TRAINING else 1),
        lambda name, case, mode: optimized.workload(name, case, mode, [case.channels_last]),
    )


SUITE = Suite(
    workloads,
    threads=(2,),
    seconds=0.5,
    count=96,
    tables=partial(tables_by_kind, [*AXES, "classifier"]),
)
