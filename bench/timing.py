"""Checks a workload's contenders against each other, then times them in turns."""

import math
import time
from collections.abc import Mapping, Sequence

import torch
from pytest_benchmark.fixture import BenchmarkFixture
from torch import Tensor

from bench.gpu import floor_seconds, peak_bytes
from bench.registry import Builder, Call, LeftOutError, Workload
from bench.report import OTHER_RUNTIMES, OURS, Result, is_peer

# Working memory takes two calls to settle, so one round would time its page faults.
LEAST_ROUNDS, MOST_ROUNDS = 2, 15
# A turn repeats a quick call for this long, which hides the clock and the cold cache.
TURN_SECONDS = 0.02
# A call this long varies little, and gains little from warming up.
LONG_CALL_SECONDS = 0.2
# A peer that is this many times slower than another of its kind sits out the remaining rounds.
BEATEN_RATIO, BEATEN_RATIO_IF_LONG = 2.0, 1.15
# Peers whose names start with these compile in their first call, so its time says nothing.
COMPILING = ("compiled", "numba", "JAX")


class Runner:
    """One contender, and its best time so far."""

    def __init__(self, call: Call, device: str) -> None:
        self.call = call
        self.device = device
        self.best_seconds = math.inf

    @property
    def calls_per_turn(self) -> int:
        return math.ceil(TURN_SECONDS / self.best_seconds)

    @property
    def turn_seconds(self) -> float:
        return self.calls_per_turn * self.best_seconds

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

    def take_warm_look(self) -> None:
        """After a slow first call, one turn is too short to judge a quick call by."""
        calls = self.calls_per_turn
        self.take_turn()
        if self.calls_per_turn > 2 * calls:
            self.take_turn()

    def _wait_for_device(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()


def time_workload(
    benchmark: BenchmarkFixture, workload: Workload, result: Result, device: str, seconds: float
) -> None:
    """Fills in `result`. pytest-benchmark times ours, and the others run between its rounds."""
    ours = Runner(workload.contenders[OURS](), device)
    peers = _build_peers(workload.contenders, result, device)
    baselines = {name: Runner(build(), device) for name, build in workload.baselines.items()}
    _check_first_calls(workload, ours, peers, result)
    for baseline in baselines.values():
        baseline.first_call()
    contenders = {OURS: ours, **peers}
    if device == "cuda":
        result.first_call_seconds = _best_seconds(contenders)
        result.peak_bytes = {name: peak_bytes(runner.call) for name, runner in contenders.items()}
    if workload.least_bytes:
        result.floor_seconds = floor_seconds(workload.flops, workload.least_bytes, device)

    # Everyone gets one look. On a CPU, the first call serves as that if every peer's was long.
    quickest = min((peers[name].best_seconds for name in filter(is_peer, peers)), default=0.0)
    needs_warm_look = device != "cpu" or quickest < LONG_CALL_SECONDS
    for name, runner in [*contenders.items(), *baselines.items()]:
        if needs_warm_look or name.startswith(COMPILING):
            runner.take_warm_look()

    def still_running() -> list[Runner]:
        unbeaten = [peer for name, peer in peers.items() if not _is_beaten(name, peers)]
        return [*unbeaten, *baselines.values()]

    def others_take_turns() -> None:
        for runner in still_running():
            runner.take_turn()
        wait_for_idle_threads()

    round_seconds = sum(runner.turn_seconds for runner in [ours, *still_running()])
    rounds = min(max(int(seconds / round_seconds), LEAST_ROUNDS), MOST_ROUNDS)
    wait_for_idle_threads()
    benchmark.pedantic(
        ours.run, teardown=others_take_turns, rounds=rounds, iterations=ours.calls_per_turn
    )
    if benchmark.stats is not None:
        ours.best_seconds = min(ours.best_seconds, benchmark.stats["min"])
    result.seconds, result.baseline_seconds = _best_seconds(contenders), _best_seconds(baselines)


def _best_seconds(runners: Mapping[str, Runner]) -> dict[str, float]:
    return {name: runner.best_seconds for name, runner in runners.items()}


def _build_peers(builders: Mapping[str, Builder], result: Result, device: str) -> dict[str, Runner]:
    peers = {}
    for name, build in builders.items():
        if name == OURS:
            continue
        try:
            peers[name] = Runner(build(), device)
        except LeftOutError as reason:
            result.left_out[name] = str(reason)
        except ModuleNotFoundError as error:
            result.left_out[name] = f"{error.name} is not installed"
    if result.left_out and not peers:
        raise LeftOutError(f"no peer can take part: {result.left_out}")
    return peers


def _check_first_calls(
    workload: Workload, ours: Runner, peers: dict[str, Runner], result: Result
) -> None:
    """Raises unless ours agrees with the first peer. Removes other peers that do not."""
    if not peers:
        ours.first_call()
        return
    first_peer, *others = peers
    expected = peers[first_peer].first_call()

    def check(name: str, runner: Runner) -> None:
        leeway = (workload.absolute_tolerance, workload.has_nan)
        actual = runner.first_call()
        check_agreement(actual, expected, workload.tolerance, name, first_peer, *leeway)

    check(OURS, ours)  # First, as another contender may share its kernels.
    for name in others:
        try:
            check(name, peers[name])
        except AssertionError:
            if not is_peer(name):
                raise
            result.left_out[name] = "its results are wrong"
            del peers[name]


def check_agreement(
    actual: Sequence[Tensor],
    expected: Sequence[Tensor],
    tolerance: float,
    name: str,
    peer: str,
    absolute_tolerance: float = 0.0,
    has_nan: bool = False,
) -> None:
    """Raises unless each tensor is within a relative L2 distance of its counterpart."""
    for index, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        label = f"result {index} of {name}"
        if got.shape != wanted.shape:
            raise AssertionError(f"{label} has shape {got.shape}, and {peer}'s {wanted.shape}")
        got, wanted = got.detach().double(), wanted.detach().double()
        if has_nan:
            either_is_a_number = ~(got.isnan() & wanted.isnan())
            got, wanted = got[either_is_a_number], wanted[either_is_a_number]
        error, scale = float((got - wanted).norm()), float(wanted.norm())
        if not error <= tolerance * scale + absolute_tolerance:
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


def _is_beaten(name: str, peers: Mapping[str, Runner]) -> bool:
    """A PyTorch peer is set only against PyTorch peers, since the fastest of those is reported."""
    if not is_peer(name):
        return False
    rivals = (
        peers[other]
        for other in filter(is_peer, peers)
        if name in OTHER_RUNTIMES or other not in OTHER_RUNTIMES
    )
    fastest = min(peer.best_seconds for peer in rivals)
    ratio = BEATEN_RATIO_IF_LONG if fastest > LONG_CALL_SECONDS else BEATEN_RATIO
    return peers[name].best_seconds > ratio * fastest
