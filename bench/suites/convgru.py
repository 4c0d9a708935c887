"""ConvGRU layers of both forms, beside the fastest way to run them in PyTorch."""

from collections.abc import Iterator
from dataclasses import replace

from bench.convlstm.case import MODES, Case
from bench.convlstm.workloads import strongest_peers, workload
from bench.registry import Settings, Suite, Workload

RESET_BEFORE = {
    "nowcasting": Case(2, 5, 8, 64, (48, 48), 3, cell="GRU"),
    "video": Case(4, 8, 128, 128, (14, 14), 3, cell="GRU"),
    "stream": Case(1, 8, 64, 64, (45, 60), 3, "cell", cell="GRU", caches_weights=True),
    "digits": Case(4, 8, 64, 64, (16, 16), 5, cell="GRU"),
}
CASES = RESET_BEFORE | {
    f"{name}-reset-after": replace(RESET_BEFORE[name], options={"reset_after": True})
    for name in ("nowcasting", "video")
}


def workloads(settings: Settings) -> Iterator[Workload]:
    for mode in MODES:
        for name, case in CASES.items():
            yield workload(name, case, mode, strongest_peers(case, mode))


SUITE = Suite(workloads, seconds=0.5)
