"""One step of a ConvLSTM or a ConvGRU in PyTorch, with each option added as one would write it.

A state of None is all zeros, and is not convolved.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.convlstm.case import Case
from bench.layouts import in_layout

CONVOLUTIONS: dict[int, Callable[..., Tensor]] = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "relu": torch.relu,
    "hard_sigmoid": F.hardsigmoid,
}

# What each of a cell's convolutions projected from a frame, or None where there is no input.
Inputs = Sequence[Tensor | None]
State = tuple[Tensor, ...]


class GateConvolution(nn.Module):
    """The sums of some gates: one convolution of x joined with h, or one of each."""

    def __init__(
        self,
        case: Case,
        weights: Mapping[str, Tensor],
        rows: slice,
        is_joined: bool,
        channels_last: bool,
    ) -> None:
        super().__init__()
        self.is_joined = is_joined or "weight_ih" not in weights
        self.padding_mode = case.options.get("padding_mode")
        self.margins = [case.kernel // 2] * 2 * len(case.size)
        self.geometry = {name: case.options[name] for name in case.geometry_options}
        self.convolution = CONVOLUTIONS[len(case.size)]
        parts = [weights[name][rows] for name in ("weight_ih", "weight_hh") if name in weights]
        self.channels = [part.shape[1] for part in parts]
        if self.is_joined:
            self.weight = nn.Parameter(in_layout(torch.cat(parts, 1), channels_last))
        else:
            self.input_weight, self.weight = (
                nn.Parameter(in_layout(part, channels_last)) for part in parts
            )
        self.bias = nn.Parameter(weights["bias"][rows])

    def convolve(
        self, input: Tensor, weight: Tensor, bias: Tensor | None, **geometry: int
    ) -> Tensor:
        if self.padding_mode:
            return self.convolution(F.pad(input, self.margins, self.padding_mode), weight, bias)
        return self.convolution(input, weight, bias, **{"padding": "same", **geometry})

    def project(self, frames: Tensor) -> Tensor:
        """Does all that needs no h."""
        if self.is_joined:
            return frames
        return self.convolve(frames, self.input_weight, self.bias, **self.geometry)

    def forward(self, input: Tensor | None, hidden: Tensor | None) -> Tensor:
        weight = self.weight
        if input is None:
            assert hidden is not None
            return self.convolve(hidden, weight, self.bias)
        if not self.is_joined:
            return input if hidden is None else self.convolve(hidden, weight, None).add_(input)
        if hidden is None:
            return self.convolve(input, weight[:, : self.channels[0]], self.bias)
        return self.convolve(torch.cat([input, hidden], 1), weight, self.bias)

    def arrange(self, gradients: Iterator[Tensor]) -> list[Tensor]:
        """Takes the gradients of `parameters()`, and gives those of our weights and bias."""
        *weights, bias = (next(gradients) for _ in self.parameters())
        return [*(weights[0].split(self.channels, 1) if self.is_joined else weights), bias]


class Cell(nn.Module):
    """`weights` are those of one direction of one of our layers, by their names without suffix."""

    gates: GateConvolution

    def __init__(
        self, case: Case, weights: Mapping[str, Tensor], is_joined: bool, channels_last: bool
    ) -> None:
        super().__init__()
        self.activation = ACTIVATIONS[case.options.get("activation", "tanh")]
        self.gate = ACTIVATIONS[case.options.get("gate_activation", "sigmoid")]
        self.output_gate_last = case.interface != "compat"
        self.convolutions = []
        for name, rows in self.split_gates(case.hidden_channels).items():
            self.convolutions.append(GateConvolution(case, weights, rows, is_joined, channels_last))
            self.add_module(name, self.convolutions[-1])
        extra = weights.get("weight_peephole", weights.get("bias_hn"))
        self.extra = None if extra is None else nn.Parameter(extra)

    def split_gates(self, channels: int) -> dict[str, slice]:
        """The rows of the weights that each convolution takes."""
        return {"gates": slice(None)}

    def arrange(self, gradients: Iterator[Tensor]) -> list[Tensor]:
        """Takes the gradients of `parameters()`, and gives those of `weights`."""
        extra = [] if self.extra is None else [next(gradients)]
        by_weight = zip(*(each.arrange(gradients) for each in self.convolutions), strict=True)
        return [*(torch.cat(rows) if rows[1:] else rows[0] for rows in by_weight), *extra]


class LSTMCell(Cell):
    def forward(self, inputs: Inputs, state: State | None) -> State:
        hidden, cell = state or (None, None)
        gates = self.gates(inputs[0], hidden)
        input_gate, forget_gate, candidate, output_gate = gates.chunk(4, 1)
        if not self.output_gate_last:
            candidate, output_gate = output_gate, candidate
        if self.extra is not None:
            over_map = (1,) * (gates.dim() - 1 - self.extra.dim())
            peepholes = self.extra.view(*self.extra.shape, *over_map).chunk(3)
            if cell is not None:
                input_gate = torch.addcmul(input_gate, peepholes[0], cell)
                forget_gate = torch.addcmul(forget_gate, peepholes[1], cell)
        added = self.gate(input_gate) * self.activation(candidate)
        cell = added if cell is None else torch.addcmul(added, self.gate(forget_gate), cell)
        if self.extra is not None:
            output_gate = torch.addcmul(output_gate, peepholes[2], cell)
        return self.gate(output_gate) * self.activation(cell), cell


class GRUCell(Cell):
    candidate: GateConvolution

    def split_gates(self, channels: int) -> dict[str, slice]:
        return {"gates": slice(2 * channels), "candidate": slice(2 * channels, None)}

    def forward(self, inputs: Inputs, state: State | None) -> State:
        (hidden,) = state or (None,)
        reset, update = self.gate(self.gates(inputs[0], hidden)).chunk(2, 1)
        kept = None if hidden is None else reset * hidden
        return _blend(self.activation(self.candidate(inputs[1], kept)), hidden, update)


class ResetAfterGRUCell(Cell):
    """Its convolution is never joined, since the reset gate comes between the two parts."""

    def forward(self, inputs: Inputs, state: State | None) -> State:
        (hidden,), (input,) = state or (None,), inputs
        assert input is not None
        assert self.extra is not None
        sizes = [2 * len(self.extra), len(self.extra)]
        gates, candidate = input.split(sizes, 1)
        from_hidden = self.extra.to(input.dtype).view(-1, *(1,) * (input.dim() - 2))
        if hidden is not None:
            bias = F.pad(self.extra, (sizes[0], 0))
            sums = self.gates.convolve(hidden, self.gates.weight, bias)
            more_gates, from_hidden = sums.split(sizes, 1)
            gates = gates + more_gates
        reset, update = self.gate(gates).chunk(2, 1)
        return _blend(self.activation(torch.addcmul(candidate, reset, from_hidden)), hidden, update)


def _blend(candidate: Tensor, hidden: Tensor | None, update: Tensor) -> State:
    return (candidate * (1 - update) if hidden is None else torch.lerp(candidate, hidden, update),)
