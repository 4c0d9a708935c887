"""Times candidate tiles on the published layers, and prints the best table for this card."""

import argparse
import json
import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from itertools import combinations, product
from pathlib import Path
from typing import Any, NamedTuple

import torch
from triton.runtime.errors import OutOfResources
from triton.testing import do_bench

from bench import gpu
from bench.convlstm.case import Case
from bench.convlstm.forcing import forced_route, forced_tile
from bench.convlstm.workloads import PUBLISHED_FOR_GPU
from bench.registry import Call
from bench.tables import Row, markdown_table
from bench.timing import check_agreement
from fastconvlstm.ops.gpu import first_use
from fastconvlstm.ops.rnn import passes
from fastconvlstm.ops.rnn.problem import Gradients, Operands, Options, ResultGradients
from fastconvlstm.ops.rnn.triton import plans
from fastconvlstm.ops.rnn.triton.tiles import Table, Tile

DTYPES = {"16-bit": torch.bfloat16, "tf32": torch.float32}
DEVICE, STEPS = "cuda", 8
TABLE_LENGTH = 3
# Rows, columns and warps.
SHAPES = [(64, 64, 4), (64, 128, 4), (128, 64, 4), (128, 64, 8), (128, 128, 4), (128, 128, 8)]
FORWARD_SHAPES = [*SHAPES, (128, 256, 8), (256, 128, 8)]
BACKWARD_SHAPES = [*SHAPES, (64, 16, 4), (64, 32, 4), (256, 64, 8)]


def candidates(table: Table, backward: bool, itemsize: int, stages: Sequence[int]) -> list[Tile]:
    shapes = BACKWARD_SHAPES if backward else FORWARD_SHAPES
    tiles = [
        Tile(rows, columns, 128 // itemsize, warps, depth)
        for (rows, columns, warps), depth in product(shapes, stages)
    ]
    return list(dict.fromkeys([*(table.backward if backward else table.forward), *tiles]))


def make_pass(case: Case, dtype: torch.dtype, backward: bool) -> tuple[plans.Layer, Call]:
    """A forward pass, or a backward one with none of the hoisted gradients."""
    weight_ih, weight_hh, bias = (each.detach().to(dtype) for each in case.module().parameters())
    cell = case.random(case.batch, case.hidden_channels, *case.size, seed=2)
    operands = Operands(case.frames().to(dtype), weight_ih, weight_hh, bias, None, None, cell, None)
    options = Options("triton", case.steps, dtype, torch.float32)
    layer = plans.describe_layer(operands, options)
    if not backward:
        return layer, lambda: [passes.forward(operands, options, None).h_n]
    saved = passes.allocate_saved(operands, options)
    incoming = ResultGradients(*passes.forward(operands, options, saved))
    wanted = [name == "c_0" for name in Gradients._fields]

    def run_backward() -> list[torch.Tensor]:
        gradients = passes.backward(operands, options, saved, incoming, wanted)
        return [gradient for gradient in gradients if gradient is not None]

    return layer, run_backward


def time_call(call: Call) -> float:
    """In seconds, without Python's share."""
    return do_bench(gpu.capture(call), warmup=5, rep=20, return_mode="median") / 1e3


class Sweep(NamedTuple):
    """One pass of one layer. It is saved as a line of JSON."""

    major: int  # Of the card's compute capability.
    kind: str
    layer: str
    backward: bool
    multiply_adds: int  # Of the shipped table.
    seconds: list[tuple[Sequence[int], float]]  # Each tile that fits the card, and its best time.
    summary: Row


def sweep(name: str, case: Case, kind: str, backward: bool, stages: Sequence[int]) -> Sweep:
    """Every candidate's result is checked before it is timed."""
    dtype = DTYPES[kind]
    layer, call = make_pass(case, dtype, backward)
    with forced_route(fused=False):
        expected = call()

    def time_with(*overrides: AbstractContextManager[object]) -> float:
        with ExitStack() as stack:
            for override in overrides:
                stack.enter_context(override)
            try:
                found = call()
            except OutOfResources:
                return math.inf
            check_agreement(found, expected, 2**-5, "a candidate", "cuDNN")
            return time_call(call)

    table = plans.find_table(layer)
    splits = {1, plans.choose_tile(layer, 0, case.batch * math.prod(case.size), backward)[1]}
    tried = {
        (tile, count): time_with(forced_route(fused=True), forced_tile(tile, backward, count))
        for tile, count in product(candidates(table, backward, dtype.itemsize, stages), splits)
    }
    best = min(tried, key=tried.__getitem__)
    times = {"Shipped": time_with(), "cuDNN": time_with(forced_route(fused=False))}
    summary = {
        heading: f"{seconds / case.steps * 1e6:.1f} us"
        for heading, seconds in {**times, "Best": tried[best]}.items()
    }
    summary |= {"Its tile": str(tuple(best[0])), "Splits": str(best[1])}
    by_tile = {tile: min(tried[tile, count] for count in splits) for tile, _ in tried}
    fitting: list[Any] = [pair for pair in by_tile.items() if math.isfinite(pair[1])]
    return Sweep(layer.card.major, kind, name, backward, table.multiply_adds, fitting, summary)


def choose_tiles(timings: Sequence[Mapping[Tile, float]]) -> tuple[Tile, ...]:
    """The few tiles whose best times, layer by layer, have the lowest geometric mean."""

    def cost(chosen: Sequence[Tile]) -> float:
        return sum(math.log(min(times[tile] for tile in chosen)) for times in timings)

    usable = [tile for tile in timings[0] if all(tile in times for times in timings)]
    return min(combinations(usable, min(TABLE_LENGTH, len(usable))), key=cost)


def load(path: Path) -> list[Sweep]:
    return [Sweep(*json.loads(line)) for line in path.read_bytes().splitlines()]


def render(sweeps: Sequence[Sweep]) -> str:
    """The times for each step, and for each kind of product an entry for `TABLES` in tiles.py."""
    parts = []
    for major, kind in dict.fromkeys(each[:2] for each in sweeps):
        of_kind = [each for each in sweeps if each[:2] == (major, kind)]
        chosen = []
        for backward, title in enumerate(("Forward", "Backward")):
            latest = {each.layer: each for each in of_kind if each.backward == backward}
            if latest:
                rows = [{"Layer": name} | each.summary for name, each in latest.items()]
                parts += [f"**{title}, {kind}, for each step**", markdown_table(rows)]
                timings = [{Tile(*tile): time for tile, time in x.seconds} for x in latest.values()]
                chosen.append(choose_tiles(timings))
        if len(chosen) == 2:
            parts.append(f"`{(major, kind)}: {Table(of_kind[0].multiply_adds, *chosen)},`")
    return "\n\n".join(parts)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.tune_gpu", description=__doc__)
    names = list(PUBLISHED_FOR_GPU)
    parser.add_argument("--kind", choices=DTYPES, default="16-bit")
    parser.add_argument("--name", nargs="+", choices=names, default=names, help="only these layers")
    parser.add_argument("--stages", nargs="+", type=int, default=[3], help="beside the table's own")
    parser.add_argument("--save", type=Path, help="a file that gains a line for each pass")
    arguments = parser.parse_args()
    if DEVICE == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    first_use.CHECKED_DEVICE = ""  # Its check of each new tile would repeat the sweep's own.
    sweeps = []
    for name, backward in product(arguments.name, (False, True)):
        case = replace(PUBLISHED_FOR_GPU[name], steps=STEPS, device=DEVICE)
        sweeps.append(sweep(name, case, arguments.kind, backward, arguments.stages))
        if arguments.save:
            with arguments.save.open("a", encoding="utf-8") as file:
                file.write(json.dumps(sweeps[-1]) + "\n")
    print(render(sweeps))


if __name__ == "__main__":
    main()
