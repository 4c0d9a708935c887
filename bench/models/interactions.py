"""The video model, beside the same network with the usual ConvLSTM loop."""

import copy
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.convlstm.case import TRAINING
from bench.layouts import in_layout, put_channels_last
from bench.models.calls import inference_call, training_call
from bench.models.cells import LSTMCell
from bench.registry import Builder, Call, Workload
from bench.report import OURS
from fastconvlstm.data.clip_format import ClipFormat
from fastconvlstm.models import InteractionModel

CLASSES = [str(index) for index in range(7)]
# Rounding flips a few ReLUs and maxima, which moves the gradients.
TOLERANCE = 5e-3


class Backbone(NamedTuple):
    stage: int
    channels: int  # Of its maps.
    stride: int  # Pixels on a side of an image for each position of a map.
    flops: float  # For a pixel.


BACKBONES = {
    "alexnet": Backbone(-1, 256, 32, 25e3),
    "resnet18": Backbone(-2, 256, 16, 56e3),
    "mobilenetv3_small_100": Backbone(-2, 48, 16, 7e3),  # Five times its arithmetic, as it runs.
}


@dataclass(frozen=True)
class Case:
    """With `frozen`, the call starts from the backbone's features, as the default recipe does."""

    batch: int
    frames: int
    size: tuple[int, int]
    backbone: str
    hidden_channels: int
    differences: bool
    frozen: bool
    autocast: torch.dtype | None = None

    def __str__(self) -> str:
        return (
            f"B={self.batch} T={self.frames} {self.size[0]}x{self.size[1]} "
            f"C={self.hidden_channels}, {self.backbone}{', differences' * self.differences}"
        )

    @property
    def map_size(self) -> list[int]:
        return [side // BACKBONES[self.backbone].stride for side in self.size]

    def cost_gflop(self, mode: str) -> float:
        backbone, hidden = BACKBONES[self.backbone], self.hidden_channels
        # Loading a weight costs about 30 positions.
        positions = self.batch * self.map_size[0] * self.map_size[1] + 30
        flops = positions * 2.0 * 9 * hidden * (2 * backbone.channels + 8 * hidden)
        if not self.frozen:
            flops += self.batch * self.size[0] * self.size[1] * backbone.flops
        return self.frames * flops * (3 if mode == TRAINING else 1) / 1e9


class PlainInteractions:
    """Swaps the model's ConvLSTM and convolutions for PyTorch's, with the same weights."""

    def __init__(self, model: InteractionModel, channels_last: bool = False) -> None:
        self.model, self.channels_last = model, channels_last
        self.head: Any = model.head
        for module in model.modules():
            for plain in (nn.Conv2d, nn.Conv3d):
                if isinstance(module, plain):
                    module.__class__ = plain
        weight_ih, weight_hh, bias = model.get_submodule("head.convlstm").parameters()
        cell = LSTMCell(weight_ih.shape[1], weight_hh.shape[1]).to(bias.device)
        cell.convolution.load_state_dict(
            {"weight": torch.cat([weight_ih, weight_hh], 1), "bias": bias}
        )
        self.head.convlstm = cell
        if channels_last:
            put_channels_last(model)

    def __call__(self, frames: Tensor) -> Tensor:
        model = self.model
        inputs = frames.float().diff(dim=1) if model.differences else frames.float()
        images = (inputs - model.input_mean[:, None, None]) / model.input_std[:, None, None]
        features = model.backbone(in_layout(images.flatten(0, 1), self.channels_last))
        return self.from_features(features.unflatten(0, (len(frames), -1)))

    def classify(self, features: Tensor) -> Tensor:
        mean, std = self.model.feature_mean[:, None, None], self.model.feature_std[:, None, None]
        return self.from_features((features - mean) / std)

    def from_features(self, features: Tensor) -> Tensor:
        return self.from_pairs(self.head.pair_convolution(features.transpose(1, 2)).unbind(2))

    def from_pairs(self, pairs: Sequence[Tensor]) -> Tensor:
        state = self.head.convlstm(pairs[0], None)
        for pair in pairs[1:]:
            state = self.head.convlstm(pair, state)
        return self.head.classifier(state[0]).mean((2, 3))


@functools.lru_cache(maxsize=1)  # The contenders copy it, which is quicker than building it.
def _model(case: Case) -> InteractionModel:
    torch.manual_seed(0)
    return InteractionModel(
        CLASSES,
        case.backbone,
        backbone_weights=None,
        backbone_stage=BACKBONES[case.backbone].stage,
        hidden_channels=case.hidden_channels,
        differences=case.differences,
        clip_format=ClipFormat(case.frames, case.size, None),
    )


def build(case: Case, mode: str, contender: str) -> Call:
    model = copy.deepcopy(_model(case))
    network = model if contender == OURS else PlainInteractions(model, contender == "channels-last")
    torch.manual_seed(0)
    leading = (case.batch, case.frames)
    if case.frozen:
        features = torch.randn(*leading, len(model.feature_mean), *case.map_size)
        find_scores = functools.partial(network.classify, features)
    else:
        frames = torch.randint(256, (*leading, 3, *case.size), dtype=torch.uint8)
        find_scores = functools.partial(network, frames)
    if mode != TRAINING:
        return inference_call(model, find_scores, case.autocast)
    labels = torch.randint(len(CLASSES), (case.batch,))
    checked = list(model.get_submodule("head.pair_convolution").parameters())
    return training_call(
        model, lambda: F.cross_entropy(find_scores(), labels), case.autocast, checked
    )


def workload(name: str, case: Case, mode: str) -> Workload:
    contenders: dict[str, Builder] = {
        contender: functools.partial(build, case, mode, contender)
        for contender in (OURS, "eager", "channels-last")
    }
    tolerance = TOLERANCE if case.autocast is None else 8 * torch.finfo(case.autocast).eps
    return Workload(name, mode, contenders, str(case), tolerance=tolerance)
