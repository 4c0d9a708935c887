"""Sudhakaran and Lanz's classifier of first-person video, and its LRCN baseline."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastconvlstm.data.clip_format import ClipFormat
from fastconvlstm.functional import conv2d
from fastconvlstm.models.backbones import Weights, build_backbone
from fastconvlstm.nn import Conv2d, ConvLSTM, optimize
from fastconvlstm.ops.arguments import (
    check_choice,
    check_count,
    check_dtype,
    check_shape,
    check_tensor,
)

_State = tuple[Tensor, Tensor] | None


class StreamState(NamedTuple):
    """What `InteractionModel.step` carries from one frame to the next."""

    frame: Tensor | None = None
    features: Tensor | None = None
    recurrent: _State = None


class InteractionModel(nn.Module):
    """A pretrained CNN on each frame, a convolution over each pair of frames, and a ConvLSTM.

    The paper sends both frames of each pair through the CNN. Neighbouring pairs share a frame, so
    here each frame goes through once, for the same result.

    Args:
        classes: Their names.
        backbone: ``"alexnet"``, as in the paper, or a timm model such as ``"resnet18"``.
        backbone_weights: ``"imagenet"``, a file of the whole network's weights, or None for a
            random start. Weights that cannot be had are an error.
        backbone_stage: Which stage of a timm model gives the maps. -1 is the last.
        head: ``"convlstm"``, or ``"lrcn"`` for the baseline: a dense LSTM on AlexNet's fc6 or on
            a timm model's pooled maps.
        hidden_channels: Of the pair convolution and of the LSTM.
        differences: Whether the CNN sees differences of neighbouring frames, not the frames.
        dropout: On the backbone's features, by channel and alike for all frames of a clip.
        clip_format: How clips are sampled and cropped. The default is the paper's.

    Example:
        >>> model = InteractionModel(["hug", "wave"], "resnet18", backbone_weights=None)
        >>> frames = torch.randint(256, (2, 3, 3, 64, 64), dtype=torch.uint8)
        >>> model(frames).shape
        torch.Size([2, 2])
    """

    input_mean: Tensor
    input_std: Tensor
    feature_mean: Tensor
    feature_std: Tensor

    def __init__(
        self,
        classes: Sequence[str],
        backbone: str = "alexnet",
        *,
        backbone_weights: Weights = "imagenet",
        backbone_stage: int = -1,
        head: str = "convlstm",
        hidden_channels: int = 256,
        differences: bool = False,
        dropout: float = 0.0,
        clip_format: ClipFormat | Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        if isinstance(classes, str) or not isinstance(classes, Sequence) or len(classes) < 2:
            raise ValueError(f"classes: expected at least two names, got {classes!r}")
        check_choice("head", head, ("convlstm", "lrcn"))
        check_count("hidden_channels", hidden_channels)
        hidden_channels = int(hidden_channels)
        if not isinstance(clip_format, ClipFormat):
            clip_format = ClipFormat(**(clip_format or {}))
        self.classes = [str(name) for name in classes]
        self.differences, self.dropout, self.clip_format = differences, dropout, clip_format
        self._arguments: dict[str, Any] = {
            "classes": self.classes,
            "backbone": backbone,
            "backbone_weights": None,  # a checkpoint brings its own
            "backbone_stage": backbone_stage,
            "head": head,
            "hidden_channels": hidden_channels,
            "differences": differences,
            "dropout": dropout,
        }

        size = clip_format.view_size
        network, mean, std = build_backbone(
            backbone, backbone_weights, size, backbone_stage, vectors=head == "lrcn"
        )
        try:
            with torch.no_grad():
                channels = network.eval()(torch.zeros(1, 3, *size)).shape[1]
        except (RuntimeError, AssertionError) as error:
            raise ValueError(
                f"clip_format: {backbone} cannot take {size} images: {error}"
            ) from None
        self.backbone = optimize(network.train())
        kind = _DenseHead if head == "lrcn" else _ConvLSTMHead
        self.head = kind(channels, hidden_channels, len(self.classes))
        self.register_buffer("input_mean", torch.tensor(mean) * (0 if differences else 255))
        self.register_buffer("input_std", torch.tensor(std) * 255)
        self.register_buffer("feature_mean", torch.zeros(channels))
        self.register_buffer("feature_std", torch.ones(channels))

    @property
    def config(self) -> dict[str, Any]:
        """The arguments that rebuild this architecture."""
        return self._arguments | {"clip_format": asdict(self.clip_format)}

    def forward(self, frames: Tensor) -> Tensor:
        """Class scores (B, classes), before softmax, for uint8 RGB `frames` (B, T, 3, H, W)."""
        _check_frames(frames, ("batch", "time"))
        least = self.head.steps_read + self.differences
        if frames.shape[1] < least:
            raise ValueError(f"frames: expected at least {least} in time, got {frames.shape[1]}")
        return self.classify(self.features(frames))

    def features(self, frames: Tensor) -> Tensor:
        """The backbone's output for each frame or difference, (B, T or T - 1, C, ...)."""
        inputs = self._inputs(frames)
        images = inputs.flatten(0, 1).to(self.input_mean.dtype)
        images.sub_(self.input_mean[:, None, None]).div_(self.input_std[:, None, None])
        # With the channels last, AlexNet's forward pass on a CPU takes a sixth less time, but the
        # line above would take three times as long.
        images = images.contiguous(memory_format=torch.channels_last)
        return self.backbone(images).unflatten(0, inputs.shape[:2])

    def classify(self, features: Tensor) -> Tensor:
        """Class scores from `features`, which can be computed once if the backbone is frozen."""
        return self._recur(features, None)[0]

    @torch.no_grad()
    def predict(self, frames: Tensor) -> Tensor:
        """Class probabilities for one clip from `read_clip`, averaged over the format's views."""
        _check_frames(frames, ("time",))
        # At another scale, the crops and the maps would give a wrong answer and no error.
        shape = (len(frames), 3, *self.clip_format.frame_size)
        check_shape("frames", frames, shape, "time, 3, and the clip format's frame_size")
        scores = torch.cat([self(view[None]) for view in self.clip_format.views(frames)])
        return scores.float().softmax(-1).mean(0)

    @torch.no_grad()
    def step(
        self, frame: Tensor, state: StreamState | None = None
    ) -> tuple[Tensor | None, StreamState]:
        """Takes the next uint8 `frame` (B, 3, H, W) of a stream.

        Returns:
            The scores that `forward` gives for all frames so far, or None while they are too few,
            and the state for the next call.
        """
        _check_frames(frame, ("batch",))
        last_frame, last_features, recurrent = state or StreamState()
        frames = frame[:, None].clone()  # a camera may reuse its buffer
        if self.differences and last_frame is None:
            return None, StreamState(frames)
        features = self.features(_after(last_frame if self.differences else None, frames))
        window, scores = _after(last_features, features)[:, -self.head.steps_read :], None
        if window.shape[1] == self.head.steps_read:
            scores, recurrent = self._recur(window, recurrent)
        return scores, StreamState(frames, features, recurrent)

    def standardize_inputs_by(self, clips: Iterable[Tensor]) -> None:
        """Takes the input's statistics from training `clips`, each uint8 (T, 3, H, W)."""
        inputs = (self._inputs(frames[None])[0] for frames in clips)
        _measure_channels(inputs, self.input_mean, self.input_std)

    def standardize_features_by(self, features: Iterable[Tensor]) -> None:
        """Takes a frozen backbone's statistics from training `features`, each (T, C, ...)."""
        _measure_channels(features, self.feature_mean, self.feature_std)

    def _inputs(self, frames: Tensor) -> Tensor:
        _check_frames(frames, ("batch", "time"))
        return frames.short().diff(dim=1) if self.differences else frames

    def _recur(self, features: Tensor, state: _State) -> tuple[Tensor, _State]:
        by_channel = (-1, *[1] * (features.dim() - 3))
        scale = self.feature_std.reciprocal().expand(len(features), 1, -1)
        scale = F.dropout(scale, self.dropout, self.training).unflatten(2, by_channel)
        return self.head((features - self.feature_mean.view(by_channel)) * scale, state)


class _PairConvolution(nn.Conv3d):
    """A 2x3x3 convolution, computed as a 3x3 one over the joined channels of two frames."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, (2, 3, 3), padding=(0, 1, 1))

    def forward(self, input: Tensor) -> Tensor:
        frames = input.transpose(1, 2)
        # Channels from the two frames alternate, as they do in the weight's memory.
        pairs = torch.stack([frames[:, :-1], frames[:, 1:]], dim=3).flatten(2, 3)
        output = conv2d(pairs.flatten(0, 1), self.weight.flatten(1, 2), self.bias, padding=1)
        return output.unflatten(0, pairs.shape[:2]).transpose(1, 2)


class _ConvLSTMHead(nn.Module):
    steps_read = 2

    def __init__(self, in_channels: int, hidden_channels: int, classes: int) -> None:
        super().__init__()
        self.pair_convolution = _PairConvolution(in_channels, hidden_channels)
        self.convlstm = ConvLSTM(
            hidden_channels, hidden_channels, 3, batch_first=True, return_sequences=False
        )
        self.classifier = Conv2d(hidden_channels, classes, 3, padding=1)
        _xavier(self.pair_convolution, self.classifier)

    def forward(self, features: Tensor, state: _State) -> tuple[Tensor, _State]:
        pairs = self.pair_convolution(features.transpose(1, 2)).transpose(1, 2)
        hidden, state = self.convlstm(pairs, state)
        return self.classifier(hidden).mean((2, 3)), state


class _DenseHead(nn.Module):
    steps_read = 1

    def __init__(self, in_channels: int, hidden_channels: int, classes: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(in_channels, hidden_channels, batch_first=True)
        self.classifier = nn.Linear(hidden_channels, classes)
        _xavier(self.lstm, self.classifier)

    def forward(self, features: Tensor, state: _State) -> tuple[Tensor, _State]:
        # Under autocast, torch's LSTM fails on a CPU without instructions for 16 bits.
        with torch.autocast("cpu", enabled=False):
            outputs, state = self.lstm(features, state)
        return self.classifier(outputs[:, -1]), state


def _xavier(*modules: nn.Module) -> None:
    for module in modules:
        for parameter in module.parameters():
            (nn.init.xavier_uniform_ if parameter.dim() > 1 else nn.init.zeros_)(parameter)


def _after(earlier: Tensor | None, latest: Tensor) -> Tensor:
    return latest if earlier is None else torch.cat([earlier, latest], dim=1)


def _check_frames(frames: Tensor, leading: tuple[str, ...]) -> None:
    check_tensor("frames", frames)
    # Floats could run to 1 or to 255, and the wrong guess would go unnoticed.
    check_dtype("frames", frames, (torch.uint8,))
    if frames.dim() != len(leading) + 3 or frames.shape[-3] != 3:
        expected = ", ".join((*leading, "3", "height", "width"))
        raise ValueError(f"frames: expected shape ({expected}), got {tuple(frames.shape)}")


def _measure_channels(batches: Iterable[Tensor], mean: Tensor, std: Tensor) -> None:
    """Fills `mean` and `std` for axis 1 of `batches`, which all have one shape."""
    moments = [torch.var_mean(batch.transpose(0, 1).flatten(1).float(), dim=1) for batch in batches]
    variances, means = map(torch.stack, zip(*moments, strict=True))
    deviations = (variances.mean(0) + means.var(0, correction=0)).sqrt()
    mean.copy_(means.mean(0))
    # A channel that is silent in training must not be amplified without bound later.
    std.copy_(deviations.clamp_min(0.25 * deviations.mean() + 1e-6))
