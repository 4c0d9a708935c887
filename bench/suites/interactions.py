"""A whole training step of the paper's video model, from the network as drawn to ours."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.convlstm.case import TRAINING
from bench.layouts import put_channels_last
from bench.models.interactions import CLASSES, TOLERANCE, PlainInteractions
from bench.registry import Call, Settings, Suite, Workload
from bench.report import OURS, Result
from bench.tables import Columns, describe_group, format_ratio, format_seconds, markdown_table
from fastconvlstm.models import InteractionModel

FRAMES, SIDE = 20, 224
# Each step keeps the changes of the ones before it.
STEPS = {
    "as drawn": "Plain PyTorch as the paper draws it: both frames of each pair through AlexNet",
    "shared": "Each frame through AlexNet once",
    OURS: "Our convolutions and ConvLSTM: `InteractionModel`",
}


def build(step: str, batch: int, device: str) -> Call:
    torch.manual_seed(0)
    model = InteractionModel(CLASSES, "alexnet", backbone_weights=None).to(device)
    frames = torch.randint(256, (batch, FRAMES, 3, SIDE, SIDE), dtype=torch.uint8).to(device)
    labels = torch.randint(len(CLASSES), (batch,)).to(device)
    forward = model if step == OURS else plain_forward(model, step)
    optimizer = torch.optim.RMSprop(model.parameters(), lr=1e-5)
    pair_convolution = model.get_submodule("head.pair_convolution")
    checked = [next(model.backbone.parameters()), *pair_convolution.parameters()]

    if step == "as drawn":  # A peer so far behind is timed once, which should not be a cold call.
        forward(frames).sum().backward()

    def train() -> Sequence[Tensor]:
        optimizer.zero_grad()
        scores = forward(frames)
        F.cross_entropy(scores, labels).backward()
        optimizer.step()
        return [scores, *(weight.grad for weight in checked if weight.grad is not None)]

    return train


def plain_forward(model: InteractionModel, step: str) -> Callable[[Tensor], Tensor]:
    """In the layouts that PyTorch is fastest in: the backbone channels-last, and the head not."""
    plain = PlainInteractions(model)
    put_channels_last(model.backbone)

    def features(frames: Tensor) -> Tensor:
        return model.features(frames).contiguous()

    def as_drawn(frames: Tensor) -> Tensor:
        images = torch.stack([frames[:, :-1], frames[:, 1:]], dim=2).flatten(0, 1)
        joined = plain.head.pair_convolution(features(images).transpose(1, 2))
        return plain.from_pairs(joined.squeeze(2).unflatten(0, (len(frames), -1)).unbind(1))

    def shared(frames: Tensor) -> Tensor:
        return plain.from_features(features(frames))

    return as_drawn if step == "as drawn" else shared


def workloads(settings: Settings) -> Iterator[Workload]:
    # On two cores the paper's batch of 12 takes minutes, so the CPU runs a third of it.
    batch = 4 if settings.device == "cpu" else 12
    contenders = {step: partial(build, step, batch, settings.device) for step in STEPS}
    shape = f"B={batch} T={FRAMES} {SIDE}x{SIDE}"
    tolerance = TOLERANCE if settings.device == "cpu" else 5e-2  # A GPU adds TF32's error.
    yield Workload("alexnet", TRAINING, contenders, shape, tolerance=tolerance)


def tables(results: Sequence[Result], columns: Columns) -> str:
    sections = []
    for result in results:
        steps = [step for step in STEPS if step in result.seconds]
        rows = [
            {
                "Network": STEPS[step],
                "Step": format_seconds(result.seconds[step]),
                "Gain": format_ratio(result.seconds[before] / result.seconds[step]),
                "In all": format_ratio(result.seconds[steps[0]] / result.seconds[step]),
            }
            for before, step in itertools.pairwise([steps[0], *steps])
        ]
        title = f"{describe_group(result.mode, result.threads)}, {result.shape}"
        sections.append(f"**{title}**\n\n{markdown_table(rows)}")
    return "\n\n".join(sections)


SUITE = Suite(workloads, devices=("cpu", "cuda"), threads=(2,), tables=tables)
