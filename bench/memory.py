"""Peak resident memory of one call, each in a new process.

Torch's own counters would miss whatever the C++ kernels or oneDNN allocate for themselves.
"""

import contextlib
import ctypes
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from bench.registry import Builder, Workload
from bench.report import OURS, is_peer
from bench.timing import check_agreement

M_MMAP_THRESHOLD = -3  # From glibc's malloc.h.


def measure_memory(workload: Workload) -> dict[str, int]:
    """Gives the bytes that each contender's first call adds to its inputs and weights."""
    context = multiprocessing.get_context("forkserver")
    # What a first call would import is no part of its cost.
    context.set_forkserver_preload([__name__, "torch._dynamo"])
    peaks, norms = {}, {}
    for name, build in workload.contenders.items():
        with ProcessPoolExecutor(1, context) as process:
            peaks[name], values = process.submit(_measure, build, torch.get_num_threads()).result()
        norms[name] = torch.tensor(values).unbind()
    peer = next(filter(is_peer, norms), OURS)
    for name in norms:
        check_agreement(norms[name], norms[peer], workload.tolerance, name, peer)
    return peaks


def _measure(build: Builder, threads: int) -> tuple[int, list[float]]:
    # Freed tensors then go back to the system, so that nobody is charged for a fragmented heap.
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 64 * 1024)
    torch.set_num_threads(threads)
    call = build()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = _status_bytes("RssAnon")
    results = call()
    # The peak also counts the libraries' code, which is paged in as it first runs.
    peak = _status_bytes("VmHWM") - _status_bytes("RssFile") - _status_bytes("RssShmem")
    return max(peak - before, 0), [float(result.detach().double().norm()) for result in results]


def _status_bytes(name: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(f"{name}:"))
