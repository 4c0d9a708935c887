"""Fits the prices by which a convolution chooses between the kernels and torch.

    python -m bench.fit_routes    # prints the constants for fastconvlstm/ops/conv/cpu.py

It times both on random convolutions, and first says how well today's prices choose.
"""

import argparse
import random
import statistics
import timeit
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.optimize import nnls

import fastconvlstm
from bench.layouts import in_layout
from bench.models.optimized import build
from bench.registry import INFERENCE, TRAINING
from bench.suites.optimize_sweep import Case, draw_convolution
from fastconvlstm.ops.conv import cpu
from fastconvlstm.ops.conv.choice import resolve_options
from fastconvlstm.ops.conv.problem import Operands


class Timing(NamedTuple):
    """Each pair is torch's, and then the kernels'."""

    work: tuple[list[float], list[float]]
    seconds: tuple[float, float]
    takes_kernels: bool


def draw_cases(seed: int) -> Iterator[Case]:
    generator = random.Random(seed)
    while True:
        case = draw_convolution(generator, generator.choice([1, 2, 2, 2, 2, 3]))
        if 0.002 < case.gflop < 0.7:
            module: Any = case.make()
            if module.groups == 1 and max(module.kernel_size) > 1:
                yield case


def measure(case: Case, mode: str) -> Timing:
    module: Any = case.make()
    input = in_layout(torch.empty(case.shape), case.channels_last, axis=1)
    geometry = module.stride, module.padding, module.dilation, module.padding_mode
    operands = Operands(input, module.weight, module.bias)
    options: Any = resolve_options(*operands, geometry, input.dim() - 2)
    call = operands, options, mode == TRAINING
    make = partial(build, case, mode, channels_last=case.channels_last)
    contenders = make(), make(fastconvlstm.optimize)
    with fastconvlstm.backend("cpu"):
        rounds = [
            [min(timeit.repeat(each, number=1, repeat=3)) for each in contenders] for _ in range(2)
        ]
    return Timing(cpu.count_work(*call), tuple(np.min(rounds, 0)), cpu.gains(*call))


def fit(work: np.ndarray, nanoseconds: np.ndarray) -> tuple[float, ...]:
    """Least squares on relative errors, reweighted so that too much counts like too little."""
    predicted = nanoseconds
    for _ in range(8):
        scale = np.sqrt(nanoseconds * predicted)
        prices, _ = nnls(work / scale[:, None], nanoseconds / scale)
        predicted = work @ prices
    return tuple(float(f"{price:.3g}") for price in prices)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    arguments = parser.parse_args()
    for mode in (INFERENCE, TRAINING):
        timings = []
        for index, case in zip(range(arguments.count), draw_cases(arguments.seed), strict=False):
            torch.set_num_threads(arguments.threads[index % len(arguments.threads)])
            timings.append(measure(case, mode))
        gains = [each.seconds[0] / each.seconds[1] if each.takes_kernels else 1 for each in timings]
        mean, losses = statistics.geometric_mean(gains), sum(gain < 0.95 for gain in gains)
        print(f"{mode}: mean {mean:.2f}x, worst {min(gains):.2f}x, {losses} over 5% slower")
        for side, name in enumerate(("torch", "kernels")):
            work = np.array([each.work[side] for each in timings], float)
            print(f"  {name}:", fit(work, np.array([1e9 * each.seconds[side] for each in timings])))


if __name__ == "__main__":
    main()
