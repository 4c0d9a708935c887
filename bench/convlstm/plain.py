"""The PyTorch peers: the usual loop, with one convolution a step over the joined x and h."""

from collections.abc import Callable, Sequence

import torch
import torch._inductor.config
import torch.nn.functional as F
from torch import Tensor, nn

from bench.convlstm.case import INFERENCE, Case, as_call
from bench.registry import Call

CONVOLUTIONS: dict[int, Callable[..., Tensor]] = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}


class PlainCell(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight)
        self.bias = nn.Parameter(bias)
        self.convolve = CONVOLUTIONS[weight.dim() - 2]

    def forward(self, frame: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        gates = self.convolve(torch.cat([frame, hidden], 1), self.weight, self.bias, padding="same")
        input_gate, forget_gate, candidate, output_gate = gates.chunk(4, 1)
        cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
        return output_gate.sigmoid() * cell.tanh(), cell


def build(case: Case, mode: str, *, channels_last: bool = False, compiled: bool = False) -> Call:
    def in_layout(tensor: Tensor, axis: int = 1) -> Tensor:
        return tensor.movedim(axis, -1).contiguous().movedim(-1, axis) if channels_last else tensor

    weight, bias = case.joined_weights()
    module = PlainCell(in_layout(weight), bias)
    step = _compile(module, freeze=mode == INFERENCE) if compiled else module

    def forward(frames: Tensor) -> list[Tensor]:
        frames = in_layout(frames.to(case.autocast or frames.dtype), axis=2)
        zeros = in_layout(frames.new_zeros(case.batch, case.hidden_channels, *case.size))
        hidden, cell = zeros, zeros.clone()
        if compiled and mode != INFERENCE:  # The first step then shares the others' graph.
            hidden.requires_grad_()
            cell.requires_grad_()
        outputs = []
        for frame in frames.unbind():
            hidden, cell = step(frame, hidden, cell)
            outputs.append(hidden)
        if case.interface == "cell":
            return outputs
        if channels_last:
            return [torch.stack([output.movedim(1, -1) for output in outputs]).movedim(-1, 2)]
        return [torch.stack(outputs)]

    def arrange(gradients: Sequence[Tensor]) -> list[Tensor]:
        return [*gradients[0].split([case.in_channels, case.hidden_channels], 1), gradients[1]]

    return as_call(case, mode, forward, list(module.parameters()), arrange)


def _compile(module: nn.Module, *, freeze: bool) -> Callable[..., tuple[Tensor, Tensor]]:
    """Freezing lets the compiler pack the weights ahead of time, as the other runtimes do."""
    compiled = torch.compile(module, fullgraph=True, dynamic=False)
    is_first_call = True

    def step(*arguments: Tensor) -> tuple[Tensor, Tensor]:
        nonlocal is_first_call
        if not is_first_call:
            return compiled(*arguments)
        is_first_call = False
        with torch._inductor.config.patch(freezing=freeze):
            return compiled(*arguments)

    return step
