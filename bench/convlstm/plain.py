"""The PyTorch peers of the recurrent layers: a loop over the cells of `plain_cells`."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from bench.compiling import compile_once
from bench.convlstm.case import Case, as_call
from bench.convlstm.plain_cells import GRUCell, Inputs, LSTMCell, ResetAfterGRUCell, State
from bench.layouts import in_layout
from bench.registry import INFERENCE, Call

Step = Callable[[Inputs, State | None], State]


class Direction:
    """One direction of one layer, with the weights of our `layer` that end in `suffix`."""

    def __init__(
        self, case: Case, layer: nn.Module, suffix: str, channels_last: bool, hoisted: bool
    ) -> None:
        self.case, self.hoisted = case, hoisted and case.call_option != "steps"
        self.order = -1 if suffix.endswith("_reverse") else 1
        weights = {
            name.removesuffix(suffix): weight.detach()
            for name, weight in layer.named_parameters()
            if name.endswith(suffix)
        }
        resets_after = case.options.get("reset_after", False)
        make = ResetAfterGRUCell if resets_after else {"LSTM": LSTMCell, "GRU": GRUCell}[case.cell]
        # An input convolution of another geometry cannot be joined to that of h.
        is_joined = not (hoisted or resets_after or case.geometry_options)
        self.cell = make(case, weights, is_joined, channels_last)
        self.step: Step = self.cell
        if case.options.get("recompute"):
            self.step = partial(
                checkpoint, self.cell, use_reentrant=False, preserve_rng_state=False
            )
        self.first_step: Step = self.step

    def compile(self, mode: str) -> None:
        """The first step is a graph of its own, which on a CPU gains too little to wait for."""
        self.step = compile_once(self.cell, freeze=mode == INFERENCE)
        if self.case.device != "cpu":
            self.first_step = compile_once(self.cell, freeze=mode == INFERENCE)

    def _project(self, frames: Tensor) -> list[Inputs]:
        convolutions, axis = self.cell.convolutions, self.case.time_axis
        if self.case.call_option == "steps":
            return [[None] * len(convolutions)] * self.case.steps
        if not self.hoisted:
            return [[each.project(frame) for each in convolutions] for frame in frames.unbind(axis)]
        images, leading = frames.flatten(0, 1), frames.shape[:2]
        projected = (each.project(images).unflatten(0, leading) for each in convolutions)
        return list(zip(*(each.unbind(axis) for each in projected), strict=True))

    def __call__(self, frames: Tensor, mask: Tensor | None, keep_all: bool) -> list[Tensor]:
        """The output of every step, or only the last state."""
        state = frames.unbind() if self.case.call_option == "steps" else None
        inputs, outputs = self._project(frames), []
        for index in range(self.case.steps)[:: self.order]:
            new_state = (self.step if state else self.first_step)(inputs[index], state)
            output = new_state[0]
            if mask is not None:
                pairs = zip(
                    new_state, state or [output.new_zeros(())] * len(new_state), strict=True
                )
                new_state = tuple(torch.where(mask[index], new, old) for new, old in pairs)
                output = output * mask[index]
            state = new_state
            if keep_all:
                outputs.append(output)
        return outputs[:: self.order] if keep_all else [new_state[0]]


def build(
    case: Case,
    mode: str,
    *,
    channels_last: bool = False,
    hoisted: bool = False,
    compiled: bool = False,
) -> Call:
    """With `hoisted`, one convolution takes the input of all the steps before the loop."""
    ours = case.module()
    endings = ["", "_reverse"] if case.options.get("bidirectional") else [""]
    layers = [
        [Direction(case, ours, f"_l{index}{end}", channels_last, hoisted) for end in endings]
        for index in range(case.options.get("num_layers", 1))
    ]
    directions = [direction for layer in layers for direction in layer]
    if compiled:
        for direction in directions:
            direction.compile(mode)
    mask = case.mask()
    if mask is not None:
        mask = mask.view(*mask.shape, 1, *(1 for _ in case.size))

    def stack(outputs: list[Tensor]) -> Tensor:
        """Keeps the layout that the outputs have, which spares a transposition."""
        if not channels_last:
            return torch.stack(outputs, case.time_axis)
        return torch.stack([each.movedim(1, -1) for each in outputs], case.time_axis).movedim(-1, 2)

    def forward(frames: Tensor) -> list[Tensor]:
        frames = in_layout(frames.to(case.autocast or frames.dtype), channels_last, axis=2)
        for layer in layers:
            keep_all = layer is not layers[-1] or case.options.get("return_sequences", True)
            outputs = [direction(frames, mask, keep_all) for direction in layer]
            if case.interface == "cell" or not keep_all:
                return outputs[0]
            frames = torch.cat(list(map(stack, outputs)), 2) if layer[1:] else stack(outputs[0])
        return [frames]

    def arrange(gradients: Sequence[Tensor]) -> list[Tensor]:
        remaining = iter(gradients)
        return [each for direction in directions for each in direction.cell.arrange(remaining)]

    trained = [weight for direction in directions for weight in direction.cell.parameters()]
    return as_call(case, mode, forward, trained, arrange)
