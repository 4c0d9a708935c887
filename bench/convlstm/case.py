"""A recurrent job: its sizes, its options, and the seeded data that every contender gets."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

import fastconvlstm
from bench.convlstm.values import VALUES, train
from bench.registry import INFERENCE, TRAINING, Call

MODES = (INFERENCE, TRAINING)


@dataclass(frozen=True)
class Case:
    """Sizes, then what differs from a plain layer.

    Attributes:
        size: The map, with one to three axes.
        interface: "layer" for a whole sequence, "cell" for a call a step, or "compat".
        options: Keywords of the layer's constructor.
        call_option: Gives the call "lengths", a "mask", a "packed" input, or "steps" and no input.
        autocast: The autocast dtype, if any.
        cell: "LSTM" or "GRU".
        caches_weights: Whether a cell's loop runs inside `cached_weights()`.
        values: One of `VALUES` for the input, or None for unit noise.
        is_trained: Whether the weights have been trained for a while.
    """

    batch: int
    steps: int
    in_channels: int
    hidden_channels: int
    size: tuple[int, ...]
    kernel: int
    interface: str = "layer"
    options: dict[str, Any] = field(default_factory=dict)
    call_option: str | None = None
    autocast: torch.dtype | None = None
    device: str = "cpu"
    cell: str = "LSTM"
    caches_weights: bool = False
    values: str | None = None
    is_trained: bool = False

    @property
    def geometry_options(self) -> set[str]:
        """The options that make the input's convolution differ from the hidden state's."""
        return {"stride", "padding", "dilation"} & self.options.keys()

    @property
    def time_axis(self) -> int:
        return int(self.options.get("batch_first", False))

    def describe(self) -> str:
        return (
            f"B={self.batch} T={self.steps} C={self.in_channels}>{self.hidden_channels} "
            f"{'x'.join(map(str, self.size))} k={self.kernel}"
        )

    def flops(self, mode: str) -> float:
        """Counts the direct convolution of a plain layer. Its backward pass takes two more."""
        positions = self.batch * self.steps * math.prod(self.size)
        taps = self.kernel ** len(self.size) * (self.in_channels + self.hidden_channels)
        gates = {"LSTM": 4, "GRU": 3}[self.cell]
        return (
            2.0 * positions * taps * gates * self.hidden_channels * (3 if mode == TRAINING else 1)
        )

    def random(self, *shape: int, seed: int) -> Tensor:
        generator = torch.Generator(self.device).manual_seed(seed)
        return torch.randn(shape, generator=generator, device=self.device)

    def frames(self) -> Tensor:
        """The input, (T, B, C, *size) and contiguous. Without one, h_0 and c_0 stacked."""
        if self.call_option == "steps":
            return self.random(2, self.batch, self.hidden_channels, *self.size, seed=1)
        leading = (self.batch, self.steps) if self.time_axis else (self.steps, self.batch)
        noise = self.random(*leading, self.in_channels, *self.size, seed=1)
        return noise if self.values is None else VALUES[self.values](noise)

    def mask(self) -> Tensor | None:
        """(T, B), with about a quarter of the frames absent: any for a mask, else the last."""
        if self.call_option == "mask":
            return self.random(self.steps, self.batch, seed=0) < 0.67
        if self.call_option in ("lengths", "packed"):
            lengths = torch.linspace(self.steps, self.steps / 2, self.batch).ceil()
            return (torch.arange(self.steps)[:, None] < lengths).to(self.device)
        return None

    def module(self, kind: str = "") -> nn.Module:
        """Our layer, or our cell if `kind` is "Cell". Every contender starts from its weights."""
        suffix = {1: "1d", 2: "", 3: "3d"}[len(self.size)]
        make = getattr(fastconvlstm, f"Conv{self.cell}{kind}{suffix}")
        torch.manual_seed(0)
        module = make(self.in_channels, self.hidden_channels, self.kernel, **self.options)
        for name, weight in module.named_parameters():
            if "peephole" in name:  # They start at zero, which would hide a fault from the check.
                nn.init.uniform_(weight, -0.5, 0.5)
        if self.is_trained:
            sizes = (self.in_channels, self.hidden_channels, self.kernel)
            module.load_state_dict(_trained_weights(make, *sizes))
        return module.to(self.device)

    def joined_weights(self) -> tuple[Tensor, Tensor]:
        """The weight and the bias of the one convolution over the input and the hidden state."""
        weight_ih, weight_hh, bias = (weight.detach() for weight in self.module().parameters())
        return torch.cat([weight_ih, weight_hh], 1), bias


@functools.cache
def _trained_weights(
    make: Callable[..., nn.Module], in_channels: int, hidden_channels: int, kernel: int
) -> dict[str, Tensor]:
    layer = make(in_channels, hidden_channels, kernel)
    train(layer, in_channels, hidden_channels)
    return layer.state_dict()


def as_call(
    case: Case,
    mode: str,
    forward: Callable[[Tensor], Sequence[Tensor]],
    parameters: Sequence[Tensor],
    arrange: Callable[[Sequence[Tensor]], Sequence[Tensor]] = tuple,
) -> Call:
    """Makes the timed call from `forward`, which maps the frames to a list of outputs.

    Training sends a random gradient into each output, and takes those of the frames and of
    `parameters`. `arrange` views the latter as our layer's parameters, for the check.
    """
    frames = case.frames().requires_grad_(mode == TRAINING)
    output_gradients: list[Tensor] = []

    def run_forward() -> Sequence[Tensor]:
        if case.autocast is None:
            return forward(frames)
        with torch.autocast(case.device, case.autocast):
            return forward(frames)

    def infer() -> Sequence[Tensor]:
        with torch.no_grad():
            return run_forward()

    def differentiate() -> Sequence[Tensor]:
        outputs = run_forward()
        if not output_gradients:
            output_gradients.extend(  # In the output's layout, as a loss would send it.
                torch.empty_like(output).copy_(case.random(*output.shape, seed=2 + index))
                for index, output in enumerate(outputs)
            )
        frames_gradient, *gradients = torch.autograd.grad(
            outputs, [frames, *parameters], output_gradients
        )
        return [*outputs, frames_gradient, *arrange(gradients)]

    return differentiate if mode == TRAINING else infer
