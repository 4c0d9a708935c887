"""Checks a workload's contenders against each other, then times them in turns."""

import math
import time
from collections.abc import Sequence

import torch
from pytest_benchmark.fixture import BenchmarkFixture
from torch import Tensor

from bench.gpu import floor_seconds, peak_bytes
from bench.registry import Call, Workload
from bench.report import OTHER_RUNTIMES, OURS, Result

FEWEST_ROUNDS = 2
MOST_ROUNDS = 15
# A turn repeats a quick call for this long, which hides the clock and the cold cache.
TURN_SECONDS = 0.02
# A peer this much slower than one of its kind cannot be the fastest, so long calls are spared.
BEATEN_RATIO = 1.15
LONG_CALL_SECONDS = 0.25


class Runner:
    """One contender, and its best time so far."""

    def __init__(self, call: Call, device: str) -> None:
        self.call = call
        self.device = device
        self.best_seconds = math.inf

    @property
    def calls_per_turn(self) -> int:
        return math.ceil(TURN_SECONDS / self.best_seconds)

    def run(self) -> None:
        self.call()
        self._wait_for_device()

    def first_call(self) -> Sequence[Tensor]:
        wait_for_idle_threads()
        start = time.perf_counter()
        results = self.call()
        self._wait_for_device()
        self.best_seconds = time.perf_counter() - start
        return results

    def take_turn(self) -> None:
        calls = self.calls_per_turn
        wait_for_idle_threads()
        start = time.perf_counter()
        for _ in range(calls):
            self.run()
        self.best_seconds = min(self.best_seconds, (time.perf_counter() - start) / calls)

    def _wait_for_device(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()


def time_workload(
    benchmark: BenchmarkFixture, workload: Workload, result: Result, device: str, seconds: float
) -> None:
    """Fills in `result`. pytest-benchmark times ours, and the peers run between its rounds."""
    runners = {name: Runner(build(), device) for name, build in workload.contenders.items()}
    ours = runners[OURS]
    peers = {name: runner for name, runner in runners.items() if name != OURS}

    first_peer, *others = peers
    expected = runners[first_peer].first_call()
    for name in (OURS, *others):  # Ours first, as another contender may share its kernels.
        check_agreement(runners[name].first_call(), expected, workload.tolerance, name, first_peer)
    del expected
    result.first_call_seconds = {name: runner.best_seconds for name, runner in runners.items()}
    if device == "cuda":
        result.peak_bytes = {name: peak_bytes(runner.call) for name, runner in runners.items()}
    if workload.least_bytes:
        result.floor_seconds = floor_seconds(workload.flops, workload.least_bytes, device)

    # The first round, with nothing left to compile, tells how many more there is time for.
    start = time.perf_counter()
    for runner in runners.values():
        runner.take_turn()
    rounds = int(seconds / (time.perf_counter() - start))
    rounds = min(max(rounds, FEWEST_ROUNDS), MOST_ROUNDS)

    def peers_take_turns() -> None:
        for name, peer in peers.items():
            if not _is_beaten(name, peers):
                peer.take_turn()
        wait_for_idle_threads()

    benchmark.pedantic(
        ours.run, teardown=peers_take_turns, rounds=rounds - 1, iterations=ours.calls_per_turn
    )
    if benchmark.stats is not None:
        ours.best_seconds = min(ours.best_seconds, benchmark.stats["min"])
    result.seconds = {name: runner.best_seconds for name, runner in runners.items()}


def check_agreement(
    actual: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float, name: str, peer: str
) -> None:
    """Raises unless each tensor is within a relative L2 distance of its counterpart."""
    for index, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        label = f"result {index} of {name}"
        if got.shape != wanted.shape:
            raise AssertionError(f"{label} has shape {got.shape}, and {peer}'s {wanted.shape}")
        got, wanted = got.detach().double(), wanted.detach().double()
        error, scale = float((got - wanted).norm()), float(wanted.norm())
        if not error <= tolerance * scale:
            raise AssertionError(f"{label} is {error:.2e} from {peer}'s, whose norm is {scale:.2e}")


def wait_for_idle_threads() -> None:
    """Every thread pool spins for a while after its work, which would slow the next contender."""
    if torch.get_num_threads() == 1:
        return
    pause = 0.005
    for _ in range(100):
        before = time.process_time()
        time.sleep(pause)
        if time.process_time() - before < pause / 10:
            return


def _is_beaten(name: str, peers: dict[str, Runner]) -> bool:
    rivals = (
        peer
        for other, peer in peers.items()
        if name in OTHER_RUNTIMES or other not in OTHER_RUNTIMES
    )
    bar = BEATEN_RATIO * min(peer.best_seconds for peer in rivals)
    return peers[name].best_seconds > max(bar, LONG_CALL_SECONDS)
