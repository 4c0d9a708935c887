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
    def __init__(self, weight: Tensor, bias: Tensor, output_gate_last: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight)
        self.bias = nn.Parameter(bias)
        self.output_gate_last = output_gate_last
        self.convolve = CONVOLUTIONS[weight.dim() - 2]

    def forward(self, frame: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        gates = self.convolve(torch.cat([frame, hidden], 1), self.weight, self.bias, padding="same")
        input_gate, forget_gate, candidate, output_gate = gates.chunk(4, 1)
        if not self.output_gate_last:
            candidate, output_gate = output_gate, candidate
        cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
        return output_gate.sigmoid() * cell.tanh(), cell


def build(case: Case, mode: str, *, channels_last: bool = False, compiled: bool = False) -> Call:
    weight, bias = case.joined_weights()
    module = PlainCell(
        in_layout(weight, channels_last), bias, output_gate_last=case.interface != "compat"
    )
    step = _compile(module, freeze=mode == INFERENCE) if compiled else module

    def forward(frames: Tensor) -> list[Tensor]:
        frames = in_layout(frames.to(case.autocast or frames.dtype), channels_last, axis=2)
        zeros = frames.new_zeros(case.batch, case.hidden_channels, *case.size)
        hidden = in_layout(zeros, channels_last)
        cell = hidden.clone()
        if compiled and mode != INFERENCE:  # The first step then shares the others' graph.
            hidden.requires_grad_()
            cell.requires_grad_()
        outputs = []
        for frame in frames.unbind(case.time_axis):
            hidden, cell = step(frame, hidden, cell)
            outputs.append(hidden)
        if case.interface == "cell":
            return outputs
        return [stack(outputs, case.time_axis, channels_last)]

    def arrange(gradients: Sequence[Tensor]) -> list[Tensor]:
        return [*gradients[0].split([case.in_channels, case.hidden_channels], 1), gradients[1]]

    return as_call(case, mode, forward, list(module.parameters()), arrange)


def in_layout(tensor: Tensor, channels_last: bool, axis: int = 1) -> Tensor:
    return tensor.movedim(axis, -1).contiguous().movedim(-1, axis) if channels_last else tensor


def stack(outputs: list[Tensor], time_axis: int, channels_last: bool) -> Tensor:
    """Stacks the steps' outputs in the layout that they have, which spares a transposition."""
    if not channels_last:
        return torch.stack(outputs, time_axis)
    return torch.stack([output.movedim(1, -1) for output in outputs], time_axis).movedim(-1, 2)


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
