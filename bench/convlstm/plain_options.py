"""The plain PyTorch equivalent of each of the layer's options, as one would add it to the loop."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from bench.convlstm.case import Case, as_call
from bench.convlstm.plain import CONVOLUTIONS, in_layout, stack
from bench.registry import Call

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "relu": torch.relu,
    "hard_sigmoid": F.hardsigmoid,
}


class Direction(nn.Module):
    """One direction of one layer, with the weights of our `layer` that end in `suffix`."""

    def __init__(self, case: Case, layer: nn.Module, suffix: str, channels_last: bool) -> None:
        super().__init__()
        self.case, self.channels_last = case, channels_last
        self.reverse = suffix.endswith("_reverse")
        self.activation = ACTIVATIONS[case.options.get("activation", "tanh")]
        self.gate = ACTIVATIONS[case.options.get("gate_activation", "sigmoid")]
        self.convolve = CONVOLUTIONS[len(case.size)]
        # An input convolution of another geometry cannot be joined to that of h.
        self.is_joined = not {"stride", "padding", "dilation"} & case.options.keys()

        names = ("weight_ih", "weight_hh", "bias", "weight_peephole")
        weight_ih, weight_hh, bias, peephole = (getattr(layer, name + suffix) for name in names)
        weights = [weight for weight in (weight_ih, weight_hh) if weight is not None]
        self.channels = [weight.shape[1] for weight in weights]
        weights = [torch.cat(weights, 1)] if self.is_joined else weights
        self.weights = [in_layout(weight, channels_last).detach() for weight in weights]
        self.bias, self.peephole = bias, peephole
        for weight in self.weights:
            weight.requires_grad_()

    def trained(self) -> list[Tensor]:
        return [*self.weights, *self.parameters()]

    def step(self, frame: Tensor | None, hidden: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        joined = torch.cat([frame, hidden], 1) if self.is_joined and frame is not None else hidden
        padding = self.case.kernel // 2
        if mode := self.case.options.get("padding_mode"):
            joined, padding = F.pad(joined, [padding] * 2 * len(self.case.size), mode), 0
        gates = self.convolve(joined, self.weights[-1], self.bias, padding=padding)
        if not self.is_joined and frame is not None:
            gates = gates + frame
        input_gate, forget_gate, candidate, output_gate = gates.chunk(4, 1)
        if self.peephole is not None:
            over_map = (1,) * (cell.dim() - 1 - self.peephole.dim())
            peepholes = self.peephole.view(*self.peephole.shape, *over_map).chunk(3)
            input_gate = torch.addcmul(input_gate, peepholes[0], cell)
            forget_gate = torch.addcmul(forget_gate, peepholes[1], cell)
        cell = self.gate(forget_gate) * cell + self.gate(input_gate) * self.activation(candidate)
        if self.peephole is not None:
            output_gate = torch.addcmul(output_gate, peepholes[2], cell)
        return self.gate(output_gate) * self.activation(cell), cell

    def forward(self, frames: Tensor, mask: Tensor | None, keep_all: bool) -> Tensor:
        case = self.case
        if not self.is_joined:
            frames = self._convolve_input(frames)
        inputs: Sequence[Tensor | None] = frames.unbind(case.time_axis)
        if case.call_option == "steps":
            (hidden, cell), inputs = frames, [None] * case.steps
        else:
            zeros = frames.new_zeros(case.batch, case.hidden_channels, *frames.shape[3:])
            hidden = cell = in_layout(zeros, self.channels_last)
        step: Callable[..., tuple[Tensor, Tensor]] = self.step
        if case.options.get("recompute"):
            step = partial(checkpoint, self.step, use_reentrant=False, preserve_rng_state=False)

        outputs = []
        for index in range(case.steps)[:: -1 if self.reverse else 1]:
            output, new_cell = step(inputs[index], hidden, cell)
            if mask is None:
                hidden, cell = output, new_cell
            else:
                hidden = torch.where(mask[index], output, hidden)
                cell = torch.where(mask[index], new_cell, cell)
                output = output * mask[index]
            if keep_all:
                outputs.append(output)
        if not keep_all:
            return hidden
        return stack(outputs[:: -1 if self.reverse else 1], case.time_axis, self.channels_last)

    def _convolve_input(self, frames: Tensor) -> Tensor:
        stride, dilation = (self.case.options.get(name, 1) for name in ("stride", "dilation"))
        padding = self.case.options.get("padding", "same")
        convolved = self.convolve(
            frames.flatten(0, 1), self.weights[0], None, stride, padding, dilation
        )
        return convolved.unflatten(0, frames.shape[:2])


def build(case: Case, mode: str, *, channels_last: bool = False) -> Call:
    ours = case.module()
    endings = ["", "_reverse"] if case.options.get("bidirectional") else [""]
    layers = [
        [Direction(case, ours, f"_l{index}{ending}", channels_last) for ending in endings]
        for index in range(case.options.get("num_layers", 1))
    ]
    directions = [direction for layer in layers for direction in layer]
    mask = case.mask()
    if mask is not None:
        mask = mask.view(*mask.shape, 1, *(1 for _ in case.size))

    def forward(frames: Tensor) -> list[Tensor]:
        frames = in_layout(frames, channels_last, axis=2)
        for layer in layers:
            keep_all = layer is not layers[-1] or case.options.get("return_sequences", True)
            outputs = [direction(frames, mask, keep_all) for direction in layer]
            frames = torch.cat(outputs, -1 - len(case.size)) if len(layer) > 1 else outputs[0]
        return [frames]

    def arrange(gradients: Sequence[Tensor]) -> list[Tensor]:
        remaining = iter(gradients)
        arranged: list[Tensor] = []
        for direction in directions:
            first, *others = (next(remaining) for _ in direction.trained())
            arranged += first.split(direction.channels, 1) if direction.is_joined else [first]
            arranged += others
        return arranged

    trained = [weight for direction in directions for weight in direction.trained()]
    return as_call(case, mode, forward, trained, arrange)
