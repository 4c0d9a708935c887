"""Measurements, the machine that they were taken on, and their files."""

import functools
import importlib.metadata
import json
import os
import platform
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

import fastconvlstm.ops.extension

OURS = "fastconvlstm"
# The peers that a user would have to leave PyTorch for, with their packages.
OTHER_RUNTIMES = {
    "ONNX Runtime": "onnxruntime",
    "OpenVINO": "openvino",
    "ncnn": "ncnn",
    "numba": "numba",
    "JAX": "jax",
    "hmmlearn": "hmmlearn",
}

ROOT = Path(__file__).resolve().parent.parent


def is_peer(contender: str) -> bool:
    """Other ways of calling ours, such as in a CUDA graph, have names that start with ours."""
    return not contender.startswith(OURS)


@dataclass
class Result:
    """One workload at one thread count. The dictionaries are by contender or by baseline."""

    name: str
    mode: str
    threads: int
    shape: str = ""
    flops: float = 0.0
    seconds: dict[str, float] = field(default_factory=dict)
    baseline_seconds: dict[str, float] = field(default_factory=dict)
    first_call_seconds: dict[str, float] = field(default_factory=dict)  # On a GPU only.
    peak_bytes: dict[str, int] = field(default_factory=dict)
    floor_seconds: float = 0.0  # The roofline's time, from the device's measured ceilings.
    left_out: dict[str, str] = field(default_factory=dict)  # Why a peer has no time.

    def peers(self, *, pytorch_only: bool = False) -> list[str]:
        others = OTHER_RUNTIMES if pytorch_only else ()
        return [name for name in self.seconds if is_peer(name) and name not in others]

    def fastest_peer(self, *, pytorch_only: bool = False) -> str:
        return min(self.peers(pytorch_only=pytorch_only), key=self.seconds.__getitem__)

    def speed_up(self, ours: str = OURS, *, pytorch_only: bool = False) -> float:
        return self.seconds[self.fastest_peer(pytorch_only=pytorch_only)] / self.seconds[ours]

    def cost_over(self, baseline: str) -> float:
        return self.seconds[OURS] / self.baseline_seconds[baseline]


@dataclass
class Report:
    """One run of one suite. Its file has a line of JSON for the run, then one for each result."""

    suite: str
    device: str
    command: str
    machine: str
    results: list[Result]

    @property
    def name(self) -> str:
        return f"{self.device}-{self.suite}"

    @property
    def hardware(self) -> str:
        """The machine without its software."""
        hardware, bracket, _ = self.machine.partition(")")
        return hardware + bracket

    def save(self, folder: Path) -> None:
        run = asdict(self)
        results = [
            {key: _rounded(value) for key, value in result.items() if value}
            for result in run.pop("results")
        ]
        text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in [run, *results])
        folder.mkdir(parents=True, exist_ok=True)
        # A run that is killed while it saves still leaves the results before this one.
        unfinished = folder / f"{self.name}.unfinished"
        unfinished.write_text(text, encoding="utf-8")
        unfinished.replace(folder / f"{self.name}.jsonl")

    @classmethod
    def load(cls, path: Path) -> "Report":
        run, *results = map(json.loads, path.read_bytes().splitlines())
        return cls(**run, results=[Result(**result) for result in results])


def _rounded(value: Any) -> Any:
    """Four digits are more than a timing can be trusted for."""
    if isinstance(value, dict):
        return {key: _rounded(entry) for key, entry in value.items()}
    return float(f"{value:.4g}") if isinstance(value, float) else value


def describe_machine(device: str, results: Iterable[Result]) -> str:
    """Names the hardware, and the versions of what took part in `results`."""
    packages = {"torch": str(torch.__version__)}
    if device == "cuda":
        hardware = torch.cuda.get_device_name()
        packages["triton"] = _version("triton")
    else:
        instruction_set = fastconvlstm.ops.extension.native.target()
        hardware = f"{_processor_name()} ({os.cpu_count()} cores, {instruction_set})"
    contenders = {name for result in results for name in result.seconds}
    for name, package in OTHER_RUNTIMES.items():
        if name in contenders:
            packages[name] = _version(package)
    versions = ", ".join(f"{name} {version}" for name, version in packages.items())
    return f"{hardware}, {platform.system()}, Python {platform.python_version()}, {versions}"


_version = functools.cache(importlib.metadata.version)


@functools.cache
def _processor_name() -> str:
    import cpuinfo  # Comes with pytest-benchmark.

    return cpuinfo.get_cpu_info().get("brand_raw", platform.machine())
