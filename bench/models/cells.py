"""Recurrent cells as public models write them. Those with `fused` have an equivalent of ours."""

from typing import Any

import torch
from torch import Tensor, nn

import fastconvlstm

State = tuple[Tensor, ...]


def convolution(in_channels: int, out_channels: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, kernel, stride, kernel // 2)


def zero_state(frame: Tensor, channels: int) -> Tensor:
    """In the frame's memory format."""
    is_last = frame.stride(1) == 1 < frame.shape[1]
    layout = torch.channels_last if is_last else torch.contiguous_format
    shape = (len(frame), channels, *frame.shape[2:])
    return torch.empty(shape, dtype=frame.dtype, device=frame.device, memory_format=layout).zero_()


def _with_weights(make: Any, weight: Tensor, bias: Tensor, hidden_channels: int) -> nn.Module:
    """One of our layers or cells, from the weight of a convolution over x joined with h."""
    channels = [weight.shape[1] - hidden_channels, hidden_channels]
    module = make(*channels, weight.shape[-1])
    values = (*weight.split(channels, 1), bias)
    module.load_state_dict(dict(zip(module.state_dict(), values, strict=True)))
    return module


class LSTMCell(nn.Module):
    """With `groups`, it normalises its gates, and so has no fused equivalent."""

    def __init__(self, in_channels: int, channels: int, kernel: int = 3, groups: int = 0) -> None:
        super().__init__()
        self.channels = channels
        self.convolution = convolution(in_channels + channels, 4 * channels, kernel)
        self.norm = nn.GroupNorm(groups, 4 * channels) if groups else nn.Identity()

    def forward(self, frame: Tensor, state: State | None) -> State:
        hidden, cell = state or [zero_state(frame, self.channels)] * 2
        gates = self.norm(self.convolution(torch.cat([frame, hidden], 1)))
        input_gate, forget_gate, candidate, output_gate = gates.chunk(4, 1)
        cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
        return output_gate.sigmoid() * cell.tanh(), cell


class LSTMLoop(nn.Module):
    """Called like `fastconvlstm.ConvLSTM`."""

    def __init__(self, in_channels: int, channels: int, kernel: int = 3, groups: int = 0) -> None:
        super().__init__()
        self.cell = LSTMCell(in_channels, channels, kernel, groups)

    def forward(self, frames: Tensor, state: State | None = None) -> tuple[Tensor, State | None]:
        outputs = []
        for frame in frames:
            state = self.cell(frame, state)
            outputs.append(state[0])
        return torch.cat(outputs).unflatten(0, frames.shape[:2]), state

    def fused(self) -> nn.Module:
        weight, bias = self.cell.parameters()
        return _with_weights(fastconvlstm.ConvLSTM, weight, bias, self.cell.channels)


class GRUCell(nn.Module):
    """Called like `fastconvlstm.ConvGRUCell`."""

    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__()
        self.channels = channels
        self.gates = convolution(in_channels + channels, 2 * channels, 3)
        self.candidate = convolution(in_channels + channels, channels, 3)

    def forward(self, frame: Tensor, hidden: Tensor | None) -> Tensor:
        hidden = zero_state(frame, self.channels) if hidden is None else hidden
        reset, update = self.gates(torch.cat([frame, hidden], 1)).sigmoid().chunk(2, 1)
        candidate = self.candidate(torch.cat([frame, reset * hidden], 1)).tanh()
        return (1 - update) * candidate + update * hidden

    def fused(self) -> nn.Module:
        pairs = zip(self.gates.parameters(), self.candidate.parameters(), strict=True)
        weight, bias = map(torch.cat, pairs)
        return _with_weights(fastconvlstm.ConvGRUCell, weight, bias, self.channels)


class SpatiotemporalCell(nn.Module):
    """PredRNN's cell, with a second memory that passes from layer to layer."""

    def __init__(self, in_channels: int, channels: int, kernel: int) -> None:
        super().__init__()
        self.from_frame = convolution(in_channels, 7 * channels, kernel)
        self.from_hidden = convolution(channels, 4 * channels, kernel)
        self.from_memory = convolution(channels, 3 * channels, kernel)
        self.to_output_gate = convolution(2 * channels, channels, kernel)
        self.to_hidden = convolution(2 * channels, channels, 1)

    def forward(self, frame: Tensor, hidden: Tensor, cell: Tensor, memory: Tensor) -> State:
        def update(old: Tensor, sums: Tensor) -> Tensor:
            input_gate, forget_gate, candidate = sums.chunk(3, 1)
            return (forget_gate + 1).sigmoid() * old + input_gate.sigmoid() * candidate.tanh()

        channels = hidden.shape[1]
        for_cell, for_memory = self.from_frame(frame).split([4 * channels, 3 * channels], 1)
        for_cell, output_gate = (for_cell + self.from_hidden(hidden)).split(3 * channels, 1)
        cell = update(cell, for_cell)
        memory = update(memory, for_memory + self.from_memory(memory))
        both = torch.cat([cell, memory], 1)
        hidden = (output_gate + self.to_output_gate(both)).sigmoid() * self.to_hidden(both).tanh()
        return hidden, cell, memory


def fuse(model: nn.Module) -> nn.Module:
    """Puts our layers and cells in the place of the model's own."""
    for name, module in list(model.named_modules()):
        if isinstance(module, (LSTMLoop, GRUCell)):
            model.set_submodule(name, module.fused())
    return model
