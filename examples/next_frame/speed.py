"""Times a model's training step beside the same model on the usual PyTorch loop."""

import copy
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

ROUNDS = 5


class PlainConvLSTM(nn.Module):
    """One convolution a step and layer, with the weights of the `fastconvlstm.ConvLSTM` given."""

    def __init__(self, fused: Any, layout: torch.memory_format) -> None:
        super().__init__()
        self.convolutions = nn.ModuleList()
        for layer in range(fused.num_layers):
            names = ("weight_ih", "weight_hh", "bias")
            *weights, bias = (fused.get_parameter(f"{name}_l{layer}") for name in names)
            weight = torch.cat(weights, 1)
            convolution = nn.Conv2d(weight.shape[1], len(weight), weight.shape[2], padding="same")
            convolution.load_state_dict({"weight": weight, "bias": bias})
            self.convolutions.append(convolution)
        self.hidden_channels, self.layout = fused.hidden_channels, layout
        self.to(weight.device, memory_format=layout)  # type: ignore[call-overload]

    def forward(self, frames: Tensor) -> tuple[Tensor, None]:
        sequence = [frame.contiguous(memory_format=self.layout) for frame in frames]
        zeros = frames.new_zeros(frames.shape[1], self.hidden_channels, *frames.shape[3:])
        for convolution in self.convolutions:
            hidden = cell = zeros.contiguous(memory_format=self.layout)
            for step, frame in enumerate(sequence):
                i, f, g, o = convolution(torch.cat([frame, hidden], 1)).chunk(4, 1)
                cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
                sequence[step] = hidden = o.sigmoid() * cell.tanh()
        return torch.stack(sequence), None


def step_seconds(model: Any, loss_of: Callable[[Any], Tensor]) -> tuple[float, float]:
    """Gives our best time and PyTorch's, in its faster memory format, for loss and gradients."""
    models = [model]
    for layout in (torch.contiguous_format, torch.channels_last):
        models.append(copy.deepcopy(model))
        models[-1].recurrence = PlainConvLSTM(model.recurrence, layout)
    times: list[list[float]] = [[] for _ in models]
    for _ in range(ROUNDS):
        losses = []
        for contender, seconds in zip(models, times, strict=True):
            start = time.perf_counter()
            loss = loss_of(contender)
            torch.autograd.grad(loss, list(contender.parameters()))
            losses.append(loss.item())  # It also waits for a GPU.
            seconds.append(time.perf_counter() - start)
        torch.testing.assert_close(losses[1:], [losses[0]] * 2, rtol=1e-2, atol=1e-6)
    return min(times[0]), min(*times[1], *times[2])
