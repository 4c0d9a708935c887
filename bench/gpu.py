"""What only a run on a card needs: CUDA graphs, cuDNN's tuning, peak memory and the roofline."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from bench.registry import Builder, Call, Workload
from bench.report import OURS, Result
from bench.tables import Columns, speed_tables

IN_GRAPH = " in a graph"


def capture(call: Call) -> Call:
    """Warms `call` up, records it in a CUDA graph, and gives a call that replays it."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            call()
    with torch.cuda.graph(graph, stream=stream):
        results = call()

    # The graph reads the tensors that `call` holds, so that has to stay alive.
    def replay(_call: Call = call) -> Sequence[Tensor]:
        graph.replay()
        return results

    return replay


def in_graph(build: Builder) -> Call:
    """The capture waits for the first call, so that it warms nothing up for other contenders."""
    replay = functools.cache(functools.partial(capture, build()))
    return lambda: replay()()


def with_graphs(workload: Workload, names: Iterable[str]) -> Workload:
    """Adds a contender that replays a CUDA graph for each of `names`."""
    usual = workload.contenders
    graphed = {name + IN_GRAPH: functools.partial(in_graph, usual[name]) for name in names}
    return replace(workload, contenders={**usual, **graphed})


def tables(results: Sequence[Result], columns: Columns) -> str:
    """Each mode twice: with no contender in a CUDA graph, and with every one free to use one."""
    views = []
    for result in results:
        called = {name: time for name, time in result.seconds.items() if IN_GRAPH not in name}
        views.append(replace(result, seconds=called))
        free = dict(result.seconds)
        free[OURS] = free.pop(OURS + IN_GRAPH, free[OURS])
        mode = f"{result.mode} with CUDA graphs"
        views.append(replace(result, mode=mode, seconds=free, peak_bytes={}, first_call_seconds={}))
    return speed_tables(views, columns)


def with_tuned_cudnn(build: Builder) -> Call:
    """Lets cuDNN time its algorithms in the first call. It remembers the winners."""
    call, is_tuned = build(), False

    def tuned_call() -> Sequence[Tensor]:
        nonlocal is_tuned
        if is_tuned:
            return call()
        is_tuned, before = True, torch.backends.cudnn.benchmark
        torch.backends.cudnn.benchmark = True
        try:
            return call()
        finally:
            torch.backends.cudnn.benchmark = before

    return tuned_call


def peak_bytes(call: Call) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


@functools.cache
def measure_ceilings(device: str, side: int = 8192) -> tuple[float, float]:
    """Operations a second in a large bfloat16 product, and bytes a second in a large copy."""
    from torch.utils.benchmark import Timer  # Its import is slow, and warns without CUDA.

    matrix = torch.randn(side, side, device=device, dtype=torch.bfloat16)
    source = matrix.repeat(8, 1)
    names = {"matrix": matrix, "source": source, "target": torch.empty_like(source)}

    def seconds(statement: str) -> float:
        return min(Timer(statement, globals=names).timeit(10).mean for _ in range(3))

    copied = 2 * source.nbytes  # Read, and written.
    return 2 * side**3 / seconds("matrix @ matrix"), copied / seconds("target.copy_(source)")


def floor_seconds(flops: float, least_bytes: float, device: str) -> float:
    flop_rate, byte_rate = measure_ceilings(device)
    return max(flops / flop_rate, least_bytes / byte_rate)
