"""Whole networks in plain PyTorch. Each maps frames, (T, B, C, H, W), to one tensor."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.models.cells import GRUCell, LSTMLoop, SpatiotemporalCell, convolution, zero_state


def each_frame(module: nn.Module, frames: Tensor) -> Tensor:
    return F.leaky_relu(module(frames.flatten(0, 1))).unflatten(0, frames.shape[:2])


class EncoderForecaster(nn.Module):
    """As in nowcasting: ConvLSTMs at two scales, whose states start those of the forecast."""

    def __init__(self, channels: int = 64) -> None:
        super().__init__()
        thin, wide = channels // 4, channels * 3 // 2
        self.down = nn.ModuleList(
            [convolution(1, thin, 3, 2), convolution(channels, channels, 3, 2)]
        )
        self.encoders = nn.ModuleList([LSTMLoop(thin, channels), LSTMLoop(channels, wide)])
        self.forecasters = nn.ModuleList([LSTMLoop(wide, wide), LSTMLoop(channels, channels)])
        self.up = nn.ModuleList(
            nn.ConvTranspose2d(*sizes, 4, 2, 1) for sizes in ((wide, channels), (channels, 1))
        )

    def forward(self, frames: Tensor) -> Tensor:
        states = []
        for down, encoder in zip(self.down, self.encoders, strict=True):
            frames, state = encoder(each_frame(down, frames))
            states.append(state)
        frames = frames[-1].expand_as(frames)
        for forecaster, up in zip(self.forecasters, self.up, strict=True):
            frames = each_frame(up, forecaster(frames, states.pop())[0])
        return frames


class RecurrentUNet(nn.Module):
    """As for event cameras: a U-Net on each frame, with a ConvGRU at each of three scales."""

    def __init__(self, channels: int = 32) -> None:
        super().__init__()
        widths = [channels, 2 * channels, 4 * channels]
        self.first, self.last = convolution(5, channels, 5), convolution(channels, 1, 1)
        self.down = nn.ModuleList(convolution(width, 2 * width, 5, 2) for width in widths)
        self.cells = nn.ModuleList(GRUCell(2 * width, 2 * width) for width in widths)
        self.middle = convolution(8 * channels, 8 * channels, 3)
        self.up = nn.ModuleList(convolution(2 * width, width, 5) for width in reversed(widths))

    def forward(self, frames: Tensor) -> Tensor:
        states: list[Tensor | None] = [None] * len(self.cells)
        outputs = []
        for frame in frames:
            skips = [self.first(frame).relu()]
            for down, cell, state in zip(self.down, self.cells, states, strict=True):
                skips.append(cell(down(skips[-1]).relu(), state))
            states = [*skips[1:]]
            maps = self.middle(skips[-1]).relu()
            for up in self.up:
                maps = up(F.interpolate(maps + skips.pop(), scale_factor=2, mode="bilinear")).relu()
            outputs.append(self.last(maps + skips.pop()))
        return torch.stack(outputs)


class PredRNN(nn.Module):
    """Two layers, on frames that are cut into 4x4 patches."""

    def __init__(self, channels: int = 64) -> None:
        super().__init__()
        self.cells = nn.ModuleList(SpatiotemporalCell(size, channels, 5) for size in (16, channels))
        self.last = convolution(channels, 16, 1)

    def forward(self, frames: Tensor) -> Tensor:
        memory = zero_state(frames[0], self.last.in_channels)
        states, outputs = [(memory, memory)] * len(self.cells), []
        for maps in frames:
            for index, cell in enumerate(self.cells):
                maps, new_cell, memory = cell(maps, *states[index], memory)
                states[index] = (maps, new_cell)
            outputs.append(self.last(maps))
        return torch.stack(outputs)


class GroupNormLSTM(nn.Module):
    def __init__(self, channels: int = 64) -> None:
        super().__init__()
        self.loop = LSTMLoop(16, channels, 5, groups=max(channels // 8, 1))

    def forward(self, frames: Tensor) -> Tensor:
        return self.loop(frames)[0]


class Raft(nn.Module):
    """torchvision's, with its 12 updates, on a pair of frames."""

    def __init__(self) -> None:
        from torchvision.models.optical_flow import raft_large

        super().__init__()
        self.raft = raft_large()

    def forward(self, frames: Tensor) -> Tensor:
        return torch.stack(self.raft(*frames))


def classifier(name: str) -> nn.Module:
    """An image classifier with random weights, such as "timm/resnet18"."""
    source, _, model = name.partition("/")
    if source == "timm":
        import timm

        return timm.create_model(model)
    import torchvision

    return torchvision.models.get_model(model)
