"""The pytest side: each selected workload, at each thread count, is one benchmark."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pytest
import torch

from bench.memory import measure_memory
from bench.registry import LeftOutError, Workload
from bench.report import Result
from bench.timing import time_workload


@dataclass
class Job:
    suite: str
    workload: Workload
    device: str
    threads: int
    seconds: float
    measures: tuple[str, ...]
    result: Result | None = None  # Set once the job has passed.
    has_ended_well: bool = False  # It passed, or cannot run on this machine.

    @property
    def label(self) -> str:
        return f"{self.suite}-{self.workload.name}-{self.workload.mode}-{self.threads}"


class JobsPlugin:
    def __init__(self, jobs: Sequence[Job], on_result: Callable[[Job], None]) -> None:
        self.jobs, self.on_result = jobs, on_result

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        metafunc.parametrize("job", self.jobs, ids=[job.label for job in self.jobs])

    def pytest_runtest_makereport(self, item: Any, call: pytest.CallInfo[None]) -> None:
        if call.when != "call":
            return
        job, error = item.callspec.params["job"], call.excinfo
        job.has_ended_well = error is None or error.errisinstance(pytest.skip.Exception)
        if job.result:
            self.on_result(job)


def run_jobs(
    jobs: Sequence[Job], on_result: Callable[[Job], None], pytest_arguments: Sequence[str] = ()
) -> int:
    """Runs `jobs`, going on after a failure, and returns pytest's exit status."""
    arguments = [__file__, "-q", "--capture=no", "-rfs", "--tb=short", "--disable-warnings"]
    arguments += ["--benchmark-quiet", "-p", "no:cacheprovider", "-p", "no:logging"]
    return int(pytest.main([*arguments, *pytest_arguments], plugins=[JobsPlugin(jobs, on_result)]))


def test_workload(request: pytest.FixtureRequest, job: Job) -> None:
    workload = job.workload
    torch.set_num_threads(job.threads)
    # Otherwise the shapes of earlier workloads use up torch.compile's limit on recompilation.
    torch.compiler.reset()
    result = Result(workload.name, workload.mode, job.threads, workload.shape, workload.flops)
    if "time" in job.measures:
        benchmark = request.getfixturevalue("benchmark")
        try:
            time_workload(benchmark, workload, result, job.device, job.seconds)
        except LeftOutError as reason:
            pytest.skip(str(reason))
        benchmark.extra_info["seconds"] = result.seconds
    if "memory" in job.measures:
        if sys.platform != "linux":
            pytest.skip("resident memory is read from Linux's /proc")
        result.peak_bytes = measure_memory(workload)
    job.result = result
