"""Times candidate tiles on the published layers, and prints the best table for this card."""

import argparse
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from itertools import combinations, product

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
from fastconvlstm.ops.rnn import passes
from fastconvlstm.ops.rnn.problem import Gradients, Operands, Options, ResultGradients
from fastconvlstm.ops.rnn.triton import plans
from fastconvlstm.ops.rnn.triton.tiles import Table, Tile

DTYPES = {"16-bit": torch.bfloat16, "tf32": torch.float32}
STEPS = 8
TABLE_LENGTH = 3
# Rows, columns and warps.
SHAPES = [(64, 64, 4), (64, 128, 4), (128, 64, 4), (128, 64, 8), (128, 128, 4), (128, 128, 8)]
FORWARD_SHAPES = [*SHAPES, (128, 256, 8), (256, 128, 8)]
BACKWARD_SHAPES = [*SHAPES, (64, 16, 4), (64, 32, 4), (256, 64, 8)]


def candidates(table: Table, backward: bool, itemsize: int, stages: Sequence[int]) -> list[Tile]:
    shapes = BACKWARD_SHAPES if backward else FORWARD_SHAPES
    tiles = [
        Tile(rows, columns if backward else columns // 4, 128 // itemsize, warps, depth)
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
        return layer, lambda: [passes.forward(operands, options, None).c_n]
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


def sweep(
    case: Case, dtype: torch.dtype, backward: bool, stages: Sequence[int]
) -> tuple[Table, dict[Tile, float], Row]:
    """The shipped table, each tile's best time, and a summary. Every result is checked."""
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
    shares = {1, plans.plan_fused(layer, backward).shares}
    tried = {
        (tile, count): time_with(forced_route(fused=True), forced_tile(tile, backward, count))
        for tile, count in product(candidates(table, backward, dtype.itemsize, stages), shares)
    }
    best = min(tried, key=tried.__getitem__)
    times = {"Shipped": time_with(), "cuDNN": time_with(forced_route(fused=False))}
    row = {
        heading: f"{seconds / case.steps * 1e6:.1f} us"
        for heading, seconds in {**times, "Best": tried[best]}.items()
    }
    by_tile = {tile: min(tried[tile, count] for count in shares) for tile, _ in tried}
    return table, by_tile, row | {"Its tile": str(tuple(best[0])), "Shares": str(best[1])}


def choose_tiles(timings: Sequence[Mapping[Tile, float]]) -> tuple[Tile, ...]:
    """The few tiles whose best times, layer by layer, have the lowest geometric mean."""

    def cost(chosen: Sequence[Tile]) -> float:
        return sum(math.log(min(times[tile] for tile in chosen)) for times in timings)

    usable = [tile for tile in timings[0] if math.isfinite(cost([tile]))]
    return min(combinations(usable, min(TABLE_LENGTH, len(usable))), key=cost)


def tune(cases: Mapping[str, Case], kind: str, stages: Sequence[int]) -> Iterator[str]:
    chosen = []
    for backward in (False, True):
        swept = [sweep(case, DTYPES[kind], backward, stages) for case in cases.values()]
        tables, timings, rows = zip(*swept, strict=True)
        chosen.append(choose_tiles(timings))
        named = [{"Layer": name} | row for name, row in zip(cases, rows, strict=True)]
        yield f"{'Backward' if backward else 'Forward'}, for each step\n\n{markdown_table(named)}\n"
    yield repr(Table(tables[0].multiply_adds, *chosen))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.tune_gpu", description=__doc__)
    names = list(PUBLISHED_FOR_GPU)
    parser.add_argument("--kind", choices=DTYPES, default="16-bit")
    parser.add_argument("--name", nargs="+", choices=names, default=names, help="only these layers")
    parser.add_argument("--stages", nargs="+", type=int, default=[3], help="beside the table's own")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    cases = {
        name: replace(PUBLISHED_FOR_GPU[name], steps=STEPS, device="cuda")
        for name in arguments.name
    }
    key = (torch.cuda.get_device_capability()[0], arguments.kind)
    print(f"{torch.cuda.get_device_name()}. The last line is TABLES[{key}] for tiles.py.\n")
    for text in tune(cases, arguments.kind, arguments.stages):
        print(text, flush=True)


if __name__ == "__main__":
    main()
