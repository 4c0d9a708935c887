"""Measurements, the machine that they were taken on, and their files."""

import importlib.metadata
import json
import os
import platform
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch

import fastconvlstm.ops.extension

OURS = "fastconvlstm"
# The peers that a user would have to leave PyTorch for, with their packages.
OTHER_RUNTIMES = {"ONNX Runtime": "onnxruntime", "OpenVINO": "openvino"}

ROOT = Path(__file__).resolve().parent.parent


@dataclass
class Result:
    """One workload at one thread count. The dictionaries are by contender."""

    name: str
    mode: str
    threads: int
    shape: str = ""
    flops: float = 0.0
    in_mean: bool = True
    seconds: dict[str, float] = field(default_factory=dict)
    first_call_seconds: dict[str, float] = field(default_factory=dict)
    peak_bytes: dict[str, int] = field(default_factory=dict)
    floor_seconds: float = 0.0  # The roofline's time, from the device's measured ceilings.

    def fastest_peer(self, *, pytorch_only: bool = False) -> str:
        left_out = {OURS, *(OTHER_RUNTIMES if pytorch_only else ())}
        peers = (name for name in self.seconds if name not in left_out)
        return min(peers, key=self.seconds.__getitem__)

    def speed_up(self, *, pytorch_only: bool = False) -> float:
        return self.seconds[self.fastest_peer(pytorch_only=pytorch_only)] / self.seconds[OURS]


@dataclass
class Report:
    """One run of one suite."""

    suite: str
    device: str
    command: str
    machine: str
    results: list[Result]

    @property
    def name(self) -> str:
        return f"{self.device}-{self.suite}"

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        text = json.dumps(asdict(self), indent=1) + "\n"
        (folder / f"{self.name}.json").write_text(text, encoding="utf-8")

    @classmethod
    def load(cls, path: Path) -> "Report":
        fields = json.loads(path.read_bytes())
        return cls(**{**fields, "results": [Result(**result) for result in fields["results"]]})


def describe_machine(device: str, results: Iterable[Result]) -> str:
    """Names the hardware, and the versions of what took part in `results`."""
    packages = {"torch": str(torch.__version__)}
    if device == "cuda":
        hardware = torch.cuda.get_device_name()
        packages["triton"] = importlib.metadata.version("triton")
    else:
        instruction_set = fastconvlstm.ops.extension.native.target()
        hardware = f"{_processor_name()} ({os.cpu_count()} cores, {instruction_set})"
    contenders = {name for result in results for name in result.seconds}
    for name, package in OTHER_RUNTIMES.items():
        if name in contenders:
            packages[name] = importlib.metadata.version(package)
    versions = ", ".join(f"{name} {version}" for name, version in packages.items())
    return f"{hardware}, {platform.system()}, Python {platform.python_version()}, {versions}"


def _processor_name() -> str:
    import cpuinfo  # Comes with pytest-benchmark.

    return cpuinfo.get_cpu_info().get("brand_raw", platform.machine())
