"""The stages and their steps, most valuable first."""

import importlib.util
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from bench.card.progress import TILES_FILE
from bench.convlstm.workloads import PUBLISHED, PUBLISHED_FOR_GPU
from bench.registry import INFERENCE, TRAINING
from bench.report import ROOT
from bench.tree_crf.workloads import PUBLISHED as PUBLISHED_CRFS

# Tests spend their time compiling, which takes a core each. More would crowd the card's memory.
MOST_WORKERS = 12
_KERNEL_TESTS = ("tests/ops/rnn/triton", "tests/ops/crf/triton")


@dataclass(frozen=True)
class Setting:
    """Where a run keeps its files, and what it runs on."""

    folder: Path
    scratch: Path  # Removed afterwards. Each benchmark saves a report in `scratch / "reports"`.
    test_seconds: float
    is_rehearsal: bool = False

    def python(self, module: str, *arguments: object) -> list[str]:
        stand_in = ["bench.card.rehearsal"] * self.is_rehearsal
        return [sys.executable, "-m", *stand_in, module, *map(str, arguments)]


@dataclass(frozen=True)
class Step:
    """Commands that run in turn, in the source folder.

    Attributes:
        seconds: Its own limit. The stage's limit may cut it shorter, and it then stays to be done.
        is_setup: Whether the later steps need it, so that it runs even if it passed before.
    """

    name: str
    commands: Sequence[Sequence[str]]
    seconds: float = float("inf")
    environment: dict[str, str] = field(default_factory=dict)
    is_setup: bool = False


@dataclass(frozen=True)
class Stage:
    purpose: str
    steps: Callable[[Setting], Iterator[Step]]
    is_optional: bool = False
    rehearsed_steps: int = 1  # The others differ only in their workload.


def pytest_command(setting: Setting, paths: Sequence[str], keywords: str) -> list[str]:
    return setting.python(
        *("pytest", "-q", "--tb=short", "--disable-warnings", "--continue-on-collection-errors"),
        *("-p", "no:benchmark", "-p", "no:cacheprovider", "-p", "bench.card.plugin"),
        *("-n", min(os.cpu_count() or 1, MOST_WORKERS), "--max-worker-restart", 100),
        *(f"--card-folder={setting.folder}", "--test-seconds", setting.test_seconds),
        *("--ignore-glob=*/test_cpu*", "--ignore-glob=*/test_compiled.py", "-k", keywords, *paths),
    )


def _check(setting: Setting) -> Iterator[Step]:
    yield Step("self-check", [setting.python("fastconvlstm")], seconds=180)
    command = pytest_command(setting, _KERNEL_TESTS, "test_emulated.py or test_card.py")
    yield Step("kernel tests", [command], environment={"OMP_NUM_THREADS": "1"})


def _tests(setting: Setting) -> Iterator[Step]:
    command = pytest_command(setting, ["tests/ops", "tests/nn"], "gpu or triton")
    yield Step("all tests", [command], environment={"OMP_NUM_THREADS": "1"})


def _benchmark(setting: Setting, suite: str, name: str, *options: str) -> list[str]:
    return setting.python(
        "bench", suite, "--name", name, *options, "--output", setting.scratch / "reports"
    )


def _crf(setting: Setting) -> Iterator[Step]:
    for name in PUBLISHED_CRFS:
        command = _benchmark(setting, "crf_gpu", name, "--device", "cuda")
        yield Step(f"CRF {name}", [command], seconds=150)


def _layers(mode: str, setting: Setting) -> Iterator[Step]:
    for name in PUBLISHED_FOR_GPU:
        command = _benchmark(setting, "convlstm_gpu", name, "--device", "cuda", "--mode", mode)
        yield Step(f"{mode} {name}", [command], seconds=240)


def _tiles(setting: Setting) -> Iterator[Step]:
    for kind in ("16-bit", "tf32"):
        for name in PUBLISHED_FOR_GPU:
            options = "--kind", kind, "--name", name, "--save", setting.folder / TILES_FILE
            yield Step(f"{kind} tiles of {name}", [setting.python("bench.tune_gpu", *options)], 240)


def _sanitize(setting: Setting) -> Iterator[Step]:
    for tool in ("memcheck", "racecheck"):
        for path in _KERNEL_TESTS:
            sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
            tests = setting.python("pytest", "-q", "-p", "no:benchmark", f"{path}/test_emulated.py")
            # Without torch's caching, every tensor is an allocation whose edges the tool can see.
            environment = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
            yield Step(f"{tool} of {path}", [sanitizer + tests], 240, environment)


def _cpu(setting: Setting) -> Iterator[Step]:
    if importlib.util.find_spec("fastconvlstm._native") is None:
        build = str(setting.scratch / "build")
        pybind11 = importlib.util.find_spec("pybind11")
        cmake_files = Path(pybind11.origin).parent if pybind11 and pybind11.origin else ""
        configure = [
            *("cmake", "-S", str(ROOT), "-B", build, "-DCMAKE_BUILD_TYPE=Release"),
            *("-DFASTCONVLSTM_REQUIRE_KERNELS=ON", f"-DPython_EXECUTABLE={sys.executable}"),
            f"-DCMAKE_PREFIX_PATH={cmake_files}",
        ]
        if shutil.which("ninja"):  # CMake would otherwise need make.
            configure.append("-GNinja")
        compile = ["cmake", "--build", build, "--parallel", str(os.cpu_count() or 1)]
        install = ["cmake", "--install", build, "--prefix", str(ROOT)]
        yield Step("C++ build", [configure, compile, install], is_setup=True)
    for name in PUBLISHED:
        yield Step(f"threads {name}", [_benchmark(setting, "threads", name)], seconds=120)


STAGES = {
    "check": Stage(
        "The self-check, then every kernel family and dtype, graphs and streams",
        _check,
        rehearsed_steps=2,
    ),
    "crf": Stage("The CRF beside its peers, with and without CUDA graphs", _crf),
    "training": Stage("The ConvLSTM's training beside its peers", partial(_layers, TRAINING)),
    "inference": Stage("The ConvLSTM's inference beside its peers", partial(_layers, INFERENCE)),
    "tests": Stage("The other tests of the ops and layers on the card", _tests),
    "tiles": Stage("The sweep of the recurrent kernels' tiles", _tiles),
    "sanitize": Stage("The kernel tests under compute-sanitizer", _sanitize, is_optional=True),
    "cpu": Stage(
        "Builds the C++ kernels, and times them on 1 to all cores",
        _cpu,
        is_optional=True,
        rehearsed_steps=2,
    ),
}
