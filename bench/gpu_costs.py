"""Counts the launches and bytes of the GPU's recurrent passes, and times their Python.

    python -m bench.gpu_costs

It needs no card. The passes run on meta tensors, planned for an H100 under bfloat16 autocast, and
nothing is compiled. A launch is a Triton kernel or a call of torch that would run at least one
kernel. Its bytes are those of the tensors that it reads and writes, each counted once.
"""

import argparse
import itertools
import os
import time
import timeit
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from bench.convlstm.case import Case
from bench.convlstm.workloads import PUBLISHED_FOR_GPU
from bench.tables import Row, markdown_table
from fastconvlstm.ops.rnn import passes
from fastconvlstm.ops.rnn.problem import Operands, Options, ResultGradients

KERNEL_LAUNCH = "fastconvlstm.ops.gpu.launch.Kernel.launch"


class Launches(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.sizes: list[int] = []
        self.results: dict[Any, list[Any]] = defaultdict(list)  # Of each of torch's ops, in order.

    def add(self, tensors: Sequence[Any]) -> None:
        distinct = {id(each): each for each in tree_leaves(tensors) if isinstance(each, Tensor)}
        self.sizes.append(sum(each.nbytes for each in distinct.values()))

    def add_kernel(self, kernel: Any, programs: int, tensors: Sequence[Any], *_: Any) -> None:
        is_backward = kernel.function.__name__ == "backward_step"  # It ignores `new_carry`.
        named = zip(kernel.pointers, tensors, strict=True)
        self.add([each for name, each in named if not (is_backward and name.startswith("new_"))])

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if not op.is_view:
            self.results[op].append(result)
            if op is torch.ops.aten.convolution_backward.default:
                gradient, maps, weight = args[:3]  # Each result takes a kernel of its own.
                for factor, found, is_wanted in zip(
                    (weight, maps, None), result, args[-1], strict=True
                ):
                    if is_wanted:
                        self.add([gradient, factor, found])
            elif "empty" not in op.name():
                self.add([args, result])
        return result


def make_passes(case: Case, is_training: bool, channels_last: bool) -> Callable[[], None]:
    """A layer is one call. A cell is a call for each step, inside `cached_weights()`."""

    def new(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        if channels_last:
            maps = torch.empty(*shape[:-1], *case.size, shape[-1], dtype=dtype, device="meta")
            return maps.movedim(-1, len(shape) - 1)
        return torch.empty(*shape, *case.size, dtype=dtype, device="meta")

    is_cell, channels = case.interface == "cell", case.hidden_channels
    calls, steps = (case.steps, 1) if is_cell else (1, case.steps)
    weight_ih, weight_hh, bias = (each.detach().to("meta") for each in case.module().parameters())
    states = [new(case.batch, channels, dtype=torch.bfloat16), new(case.batch, channels)]
    frames = new(steps, case.batch, case.in_channels)
    operands = Operands(frames, weight_ih, weight_hh, bias, None, *(states if is_cell else [None]))
    options = Options("triton", steps, torch.bfloat16, torch.float32, return_sequences=not is_cell)
    wanted = [operand is not None for operand in operands[:-1]]

    def run() -> None:
        cache: dict[Any, Any] | None = {} if is_cell else None
        for _ in range(calls):
            saved = passes.allocate_saved(operands, options) if is_training else None
            results = passes.allocate_results(operands, options)
            passes.fill_results(operands, options, results, saved, cache)
            if saved is not None:
                gradients = passes.allocate_gradients(operands, options, wanted)
                incoming = ResultGradients(*results)
                passes.fill_gradients(operands, options, saved, incoming, gradients, cache)

    return run


def _do_nothing(*_: object) -> None:
    pass


def measure(run: Callable[[], None]) -> Row:
    launches = Launches()
    with mock.patch(KERNEL_LAUNCH, lambda *given: launches.add_kernel(*given)), launches:
        run()
    # Torch's meta kernels are slow Python, so the timed runs replay their results.
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(), mock.patch(KERNEL_LAUNCH, _do_nothing):
        warnings.simplefilter("ignore")
        for op, results in launches.results.items():
            replay = itertools.cycle(results)
            library.impl(
                op, lambda *_, replay=replay, **__: next(replay), "Meta", allow_override=True
            )
        seconds = min(timeit.repeat(run, timer=time.thread_time, number=1, repeat=30))
    library._destroy()
    return {
        "launches": str(len(launches.sizes)),
        "MB": f"{sum(launches.sizes) / 1e6:.0f}",
        "host us": f"{seconds * 1e6:.0f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_costs", description=__doc__)
    names = list(PUBLISHED_FOR_GPU)
    parser.add_argument("--name", nargs="+", choices=names, default=names, help="only these layers")
    parser.add_argument("--channels-last", action="store_true", help="for the frames and states")
    arguments = parser.parse_args()
    os.environ["TRITON_INTERPRET"] = "1"  # Triton then needs no driver.
    rows = []
    for name in arguments.name:
        rows.append({"Layer": name})
        for mode in ("Inference", "Training"):
            run = make_passes(PUBLISHED_FOR_GPU[name], mode == "Training", arguments.channels_last)
            rows[-1] |= {f"{mode} {heading}": text for heading, text in measure(run).items()}
    print(markdown_table(rows))


if __name__ == "__main__":
    main()
