"""What has been done so far, in a file that gains a line for each step and each test."""

import json
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TypeVar

Item = TypeVar("Item")

PASSED, SKIPPED, FAILED, TIMED_OUT = "passed", "skipped", "failed", "timed out"
# Not .jsonl, since `bench.publish` takes every such file of the folder for a benchmark's report.
PROGRESS_FILE, TILES_FILE = "progress.ndjson", "tiles.ndjson"
LOG_FILE, REPORT_FILE = "log.txt", "report.md"
MOST_DETAIL = 3000  # Characters.


@dataclass(frozen=True)
class Outcome:
    kind: str  # "step", "test", or "machine" for the line that names the card.
    name: str
    status: str = PASSED
    seconds: float = 0.0
    detail: str = ""  # The end of the output, or the reason for a skip.

    @property
    def has_failed(self) -> bool:
        return self.status in (FAILED, TIMED_OUT)


class Progress:
    def __init__(self, folder: Path) -> None:
        self.path = folder / PROGRESS_FILE

    def add(self, outcome: Outcome) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(asdict(outcome)) + "\n")

    def latest(self, kind: str) -> dict[str, Outcome]:
        """Each one's last outcome, by name."""
        lines = self.path.read_bytes().splitlines() if self.path.exists() else []
        outcomes = (Outcome(**json.loads(line)) for line in lines)
        return {outcome.name: outcome for outcome in outcomes if outcome.kind == kind}

    def statuses(self, kind: str) -> dict[str, str]:
        return {name: outcome.status for name, outcome in self.latest(kind).items()}


def still_to_do(
    items: Iterable[Item], name_of: Callable[[Item], str], statuses: dict[str, str]
) -> list[Item]:
    """All that has not passed. What was tried before goes last, so that a hang holds nothing up."""
    left = [item for item in items if statuses.get(name_of(item)) != PASSED]
    return sorted(left, key=lambda item: name_of(item) in statuses)
