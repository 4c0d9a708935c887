"""The pytest side: each selected workload, at each thread count, is one benchmark."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass

import pytest
import torch

from bench.memory import measure_memory
from bench.registry import Workload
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

    @property
    def label(self) -> str:
        return f"{self.suite}-{self.workload.name}-{self.workload.mode}-{self.threads}"


class JobsPlugin:
    def __init__(self, jobs: Sequence[Job]) -> None:
        self.jobs = jobs

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        metafunc.parametrize("job", self.jobs, ids=[job.label for job in self.jobs])


def run_jobs(jobs: Sequence[Job], pytest_arguments: Sequence[str] = ()) -> int:
    """Runs `jobs`, going on after a failure, and returns pytest's exit status."""
    arguments = [__file__, "--no-header", "--tb=short", "--disable-warnings", "--benchmark-quiet"]
    arguments += ["-p", "no:cacheprovider", "-p", "no:logging", *pytest_arguments]
    return int(pytest.main(arguments, plugins=[JobsPlugin(jobs)]))


def test_workload(request: pytest.FixtureRequest, job: Job) -> None:
    workload = job.workload
    torch.set_num_threads(job.threads)
    # Otherwise the shapes of earlier workloads use up torch.compile's limit on recompilation.
    torch.compiler.reset()
    result = Result(
        workload.name, workload.mode, job.threads, workload.shape, workload.flops, workload.in_mean
    )
    if "time" in job.measures:
        benchmark = request.getfixturevalue("benchmark")
        time_workload(benchmark, workload, result, job.device, job.seconds)
        benchmark.extra_info["seconds"] = result.seconds
    if "memory" in job.measures:
        if sys.platform != "linux":
            pytest.skip("resident memory is read from Linux's /proc")
        result.peak_bytes = measure_memory(workload)
    job.result = result
