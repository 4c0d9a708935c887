"""Fits the convolution engine's cost model to this CPU, or checks the plans that it chooses.

    python -m bench.fit_costs fit      # prints the constants for csrc/conv/cost.h
    python -m bench.fit_costs check    # times every plan of random layers

Set FASTCONVLSTM_ISA to do so for another instruction set.
"""

import argparse
import functools
import itertools
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.optimize import nnls

import fastconvlstm
from fastconvlstm.ops.conv import cpu
from fastconvlstm.ops.conv.problem import Gradients, Operands, Options
from fastconvlstm.ops.extension import native

# Keywords of `override_plans`.
Choices = dict[str, Any]


class Layer(NamedTuple):
    batch: int
    in_channels: int
    out_channels: int
    map_size: tuple[int, int]
    kernel: int

    def multiply_adds(self) -> int:
        pixels = self.batch * math.prod(self.map_size)
        return pixels * self.in_channels * self.out_channels * self.kernel**2


class Timing(NamedTuple):
    choices: Choices
    estimate: Callable[[], float]
    seconds: float


def draw_layers(seed: int, least_work: float, most_work: float) -> Iterator[Layer]:
    draw = random.Random(seed)

    def between(least: int, most: int) -> int:
        return round(math.exp(draw.uniform(math.log(least), math.log(most))))

    while True:
        side, outputs = between(4, 96), 4 * between(1, 256)
        map_size = side, round(side * draw.uniform(1, 1.5))
        kernel = draw.choice((1, 3, 3, 3, 3, 5, 5))
        layer = Layer(between(1, 16), between(2, 512), outputs, map_size, kernel)
        if least_work < layer.multiply_adds() < most_work:
            yield layer


def candidates(layer: Layer) -> list[Choices]:
    sizes = [size[0] for size in native.conv.winograd_sizes if size[1:] == (layer.kernel, 1)]
    tiles = [(1, 1, 1), *((1, *pair) for pair in itertools.combinations_with_replacement(sizes, 2))]
    found: list[Choices] = [
        {"tile": tile, "keep_weights": keep} for tile in tiles for keep in (False, True)
    ]
    is_narrow = layer.kernel == 1 or layer.out_channels <= 32
    return [*found, {"pixels_in_lanes": True}] if is_narrow else found


def best_seconds(call: Callable[[], object], rounds: int = 3) -> float:
    times = []
    for _ in range(rounds):
        start = time.thread_time()
        call()
        times.append(time.thread_time() - start)
    return min(times)


def time_convolutions(layer: Layer, draw: random.Random, count: int) -> Iterator[Timing]:
    margins = (layer.kernel // 2,) * 2
    options = Options("cpu", (1, 1), (1, 1), margins, margins, "zeros")
    input = torch.randn(layer.batch, layer.in_channels, *layer.map_size)
    weight = torch.randn(layer.out_channels, layer.in_channels, layer.kernel, layer.kernel)
    operands = Operands(input, weight, None)
    output = torch.randn(options.output_shape(operands))
    gradients = Gradients(torch.empty_like(input), torch.empty_like(weight), None)
    shapes = (native.conv.Options(options), input.shape, weight.shape)
    every = candidates(layer)
    for choices in [every[-1], *draw.sample(every, min(count, len(every)))]:
        native.conv.override_plans(**choices)
        is_backward = draw.random() < 0.35
        run = (
            functools.partial(cpu.backward, operands, options, output, gradients, None)
            if is_backward
            else functools.partial(cpu.forward, operands, options, output, None)
        )
        estimate = functools.partial(native.conv.estimate, *shapes, 1, is_backward)
        yield Timing(choices, estimate, best_seconds(run))


def predict(timings: list[Timing], costs: dict[str, float]) -> np.ndarray:
    native.conv.set_costs(costs)
    cycles = []
    for timing in timings:
        native.conv.override_plans(**timing.choices)
        cycles.append(timing.estimate())
    return np.array(cycles)


def fit(seed: int, layers: int, gigahertz: float) -> None:
    draw = random.Random(seed)
    drawn = itertools.islice(draw_layers(seed, 5e6, 6e8), layers)
    timings = [timing for layer in drawn for timing in time_convolutions(layer, draw, 5)]
    cycles = np.array([timing.seconds for timing in timings]) * gigahertz * 1e9
    costs = native.conv.costs()
    start = np.array(list(costs.values()))

    def show_error(label: str) -> None:
        errors = np.abs(np.log(predict(timings, costs) / cycles))
        print(f"{label}: median error {np.median(errors):.0%} over {len(timings)} timings")

    show_error("Before")
    # The model is piecewise linear, so a few rounds of linear least squares settle it.
    for _ in range(4):
        base = predict(timings, costs)
        slopes = [
            (predict(timings, costs | {name: value + 1e-3}) - base) / 1e-3
            for name, value in costs.items()
        ]
        # Relative errors, and a pull towards the present constants, since several rise together
        # in most plans and the timings alone would trade them off freely.
        pull = 1 / (start + 0.1)
        rows = np.vstack([np.stack(slopes, 1) / cycles[:, None], np.diag(pull)])
        fitted, _ = nnls(rows, np.concatenate([np.ones(len(timings)), pull * start]))
        costs = dict(zip(costs, fitted.tolist(), strict=True))
    show_error("After")
    for name, value in costs.items():
        print(f"  X({name}, {value:.3g})")


def check(seed: int, layers: int, trains: bool) -> None:
    losses = []
    for layer in itertools.islice(draw_layers(seed, 1e7, 3e8), layers):
        module = fastconvlstm.ConvLSTM(layer.in_channels, layer.out_channels // 4, layer.kernel)
        frames = torch.randn(5, layer.batch, layer.in_channels, *layer.map_size)

        def run(module: torch.nn.Module = module, frames: torch.Tensor = frames) -> None:
            with torch.set_grad_enabled(trains):
                output = module(frames)[0]
            if trains:
                output.backward(output.detach())

        seconds = {}
        for choices in [*candidates(layer), {}]:
            native.conv.override_plans(**choices)
            seconds[str(choices)] = best_seconds(run, 2)
        # The least of many noisy times is too small, so the winner is timed again.
        winner = next(
            c for c in [*candidates(layer), {}] if seconds[str(c)] == min(seconds.values())
        )
        rematch = []
        for choices in (winner, {}):
            native.conv.override_plans(**choices)
            rematch.append(best_seconds(run, 5))
        losses.append(max(rematch[1] / rematch[0], 1))
        print(f"{layer}: {losses[-1]:.2f} times the time of {winner}", flush=True)
    print(f"Mean loss {statistics.geometric_mean(losses) - 1:.1%}, worst {max(losses) - 1:.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("task", choices=("fit", "check"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--layers", type=int, default=150)
    parser.add_argument("--gigahertz", type=float, default=3.2, help="the core's clock under load")
    parser.add_argument("--train", action="store_true", help="check training, not inference")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if arguments.task == "fit":
        fit(arguments.seed, arguments.layers, arguments.gigahertz)
    else:
        check(arguments.seed, arguments.layers, arguments.train)


if __name__ == "__main__":
    main()
