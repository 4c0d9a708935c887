"""What there is to measure. Each module of `bench.suites` is a suite, and defines `SUITE`."""

import importlib
import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from bench import suites
from bench.report import Report, Result, is_peer
from bench.tables import Columns, left_out_notes, speed_tables

# One whole public call. It returns the tensors to check, in the same order for every contender.
Call = Callable[[], Sequence[Tensor]]
# Makes a contender's own inputs and weights from a fixed seed. It is not timed.
Builder = Callable[[], Call]

INFERENCE, TRAINING = "inference", "training"


class LeftOutError(Exception):
    """Raised by the builder of a peer that cannot take part. The report gives the reason."""


def left_out(reason: str) -> Builder:
    def refuse() -> Call:
        raise LeftOutError(reason)

    return refuse


@dataclass(frozen=True)
class Settings:
    """What the command line tells the suites."""

    device: str = "cpu"
    seed: int = 0
    count: int = 100
    max_gflop: float = 4.0


@dataclass(frozen=True)
class Workload:
    """One job, and the contenders that do it.

    Attributes:
        mode: Such as "inference" or "training". Each mode gets its own table and mean.
        contenders: Ours, under the name `report.OURS`, then the peers, and then any other ways
            of calling ours. All results are checked against the first peer's.
        shape: The sizes, in words, for the table.
        flops: Floating-point operations of one call done directly, or 0 if not known.
        tolerance: The largest relative L2 difference allowed in any result.
        absolute_tolerance: Added to that, where a result may be nothing but rounding.
        has_nan: Whether results may hold NaN, which must then be at the same places.
        baselines: Other calls of ours to set the time against. They take turns with the
            contenders, but are no peers and are not checked.
        least_bytes: The memory traffic that no contender can avoid, or 0 for no roofline.
    """

    name: str
    mode: str
    contenders: Mapping[str, Builder]
    shape: str = ""
    flops: float = 0.0
    tolerance: float = 1e-4
    absolute_tolerance: float = 0.0
    has_nan: bool = False
    baselines: Mapping[str, Builder] = field(default_factory=dict)
    least_bytes: float = 0.0

    def without(self, is_unwanted: Callable[[str], bool]) -> "Workload":
        """Leaves out some peers, but never the first, which the results are checked against."""
        first_peer = next(filter(is_peer, self.contenders), None)
        kept = {
            name: build
            for name, build in self.contenders.items()
            if name == first_peer or not (is_peer(name) and is_unwanted(name))
        }
        return replace(self, contenders=kept)


@dataclass(frozen=True)
class Suite:
    """Workloads that share a report.

    Attributes:
        workloads: Lists them, cheaply: the builders do the work.
        devices: The device types that it runs on.
        threads: The CPU thread counts that it runs at, unless the command line names others.
        seconds: The time to spend on the rounds of one workload, beyond the fewest allowed.
        count: How many shapes a sweep draws, unless the command line says.
        measures: "time", "memory" or both. Memory is measured in a new process, so it needs
            builders that can be pickled.
        columns: Extra columns of the tables, by heading.
        tables: Lays out the results, given those columns.
    """

    workloads: Callable[[Settings], Iterable[Workload]]
    devices: tuple[str, ...] = ("cpu",)
    threads: tuple[int, ...] = (1, 2)
    seconds: float = 1.5
    count: int = Settings.count
    measures: tuple[str, ...] = ("time",)
    columns: Columns = field(default_factory=dict)
    tables: Callable[[Sequence[Result], Columns], str] = speed_tables


def suite_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(suites.__path__)]


def load_suite(name: str) -> Suite:
    return importlib.import_module(f"{suites.__name__}.{name}").SUITE


def render(report: Report) -> str:
    """Gives a report's tables in Markdown, with the command and the machine."""
    suite = load_suite(report.suite)
    parts = [
        suite.tables(report.results, suite.columns),
        left_out_notes(report.results),
        f"`{report.command}` on {report.machine}.",
    ]
    return "\n\n".join(filter(None, parts))
