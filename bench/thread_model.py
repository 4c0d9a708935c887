"""Models how the recurrent kernels would scale on more cores than this machine has.

    python -m bench.thread_model --threads 16 64

It plans for that many threads, runs each parallel loop's workers one after another, and times them.
A call would then take at least its serial time, plus each loop's slowest worker and a barrier. This
is a bound and not a measurement: it leaves out shared caches and the memory's bandwidth.
"""

import argparse
import ctypes
import dataclasses
import itertools
import time
from typing import Any

import torch

from bench.convlstm import ours
from bench.convlstm.case import MODES
from bench.convlstm.workloads import PUBLISHED
from bench.registry import Call
from fastconvlstm.ops.extension import native

BARRIER_SECONDS = 5e-6  # Assumed: starting and ending one parallel loop on many cores.

_Index = ctypes.c_int64
_Worker = ctypes.CFUNCTYPE(None, _Index, _Index, ctypes.c_void_p)
_Pool = ctypes.CFUNCTYPE(ctypes.c_int32, _Index, _Index, _Index, _Worker, ctypes.c_void_p)


@dataclasses.dataclass
class Trace:
    loops: int = 0
    work: float = 0  # Of all workers.
    slowest: float = 0  # Of each loop's slowest worker.
    in_pool: float = 0  # The work, and this tool's own overhead.
    total: float = 0

    def serial(self) -> float:
        return self.total - self.in_pool

    def bound(self) -> float:
        return self.serial() + self.slowest + self.loops * BARRIER_SECONDS


def trace_once(call: Call) -> Trace:
    trace = Trace()

    def run_in_turn(begin: int, end: int, _grain: int, worker: Any, context: Any) -> int:
        marks = [time.thread_time()]
        for number in range(begin, end):
            worker(number, number + 1, context)
            marks.append(time.thread_time())
        seconds = [later - earlier for earlier, later in itertools.pairwise(marks)]
        trace.loops += 1
        trace.work += sum(seconds)
        trace.slowest += max(seconds)
        trace.in_pool += time.thread_time() - marks[0]
        return 0

    pool = _Pool(run_in_turn)
    native.set_parallel_for(ctypes.cast(pool, ctypes.c_void_p).value, work_stealing=False)
    start = time.thread_time()
    call()
    trace.total = time.thread_time() - start
    native.set_parallel_for(0)
    return trace


def best_trace(call: Call, threads: int) -> Trace:
    torch.get_num_threads = lambda: threads  # Only our planner is told, and torch keeps one.
    return min((trace_once(call) for _ in range(3)), key=Trace.bound)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--threads", type=int, nargs="+", default=[16, 64])
    parser.add_argument("--name", nargs="+", default=list(PUBLISHED), choices=list(PUBLISHED))
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print("| Layer | Mode | Threads | Serial | Loops | Imbalance | Repeated work | Bound |")
    print("|---" * 8 + "|")
    for name in arguments.name:
        for mode in MODES:
            call = ours.build(PUBLISHED[name], mode)
            alone = best_trace(call, 1).total
            for threads in arguments.threads:
                trace = best_trace(call, threads)
                imbalance = trace.slowest * threads / trace.work if trace.loops else threads
                print(
                    f"| {name} | {mode} | {threads} | {trace.serial() / alone:.1%} | {trace.loops} "
                    f"| {imbalance:.1f} | {(trace.work + trace.serial()) / alone:.1f} "
                    f"| {alone / trace.bound():.1f}x |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
