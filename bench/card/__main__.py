"""Tests, times and tunes the kernels on this machine's GPU, with no network and no build.

Each result is saved in FOLDER as it comes. Given that folder again, it goes on where it stopped.
"""

import argparse
import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from bench.card.progress import REPORT_FILE, Outcome, Progress
from bench.card.runner import run_stage
from bench.card.stages import STAGES, Setting

REHEARSAL = "A rehearsal on the CPU, whose figures mean nothing"


def _positive(text: str) -> float:
    if not 0 < float(text) < 1e6:
        raise argparse.ArgumentTypeError(f"expected a positive number, got {text}")
    return float(text)


def build_parser() -> argparse.ArgumentParser:
    listing = "\n".join(
        f"  {name:11}{stage.purpose}{' (only if named)' * stage.is_optional}"
        for name, stage in STAGES.items()
    )
    parser = argparse.ArgumentParser(
        prog="python -m bench.card",
        description=__doc__,
        epilog=f"stages:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("folder", type=Path, metavar="FOLDER")
    add("stages", nargs="*", metavar="STAGE", help="default: all but the optional ones, in order")
    add("--minutes", type=_positive, default=7.5, help="the limit for each stage (default: 7.5)")
    add(
        "--test-seconds", type=_positive, default=150, help="the limit for each test (default: 150)"
    )
    add("--rehearse", action="store_true", help="run each stage's first steps, tiny, on the CPU")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 if a step failed, or else 3 if a stage ran out of time, or else 0."""
    parser = build_parser()
    arguments = parser.parse_args(argv)
    if unknown := set(arguments.stages) - set(STAGES):
        parser.error(f"STAGE: expected some of {list(STAGES)}, got {sorted(unknown)}")
    if not (arguments.rehearse or torch.cuda.is_available()):
        parser.error("torch finds no CUDA device; --rehearse tries the command without one")
    folder = arguments.folder.resolve()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"FOLDER: expected a folder to write in, got {folder} ({error.strerror})")
    progress = Progress(folder)
    machine = REHEARSAL if arguments.rehearse else torch.cuda.get_device_name()
    if others := progress.latest("machine").keys() - {machine}:
        parser.error(f"FOLDER: expected a new one or this card's, got that of {others.pop()!r}")
    progress.add(Outcome("machine", machine))

    names = arguments.stages or [name for name, stage in STAGES.items() if not stage.is_optional]
    unfinished, step_names = [], set()
    with tempfile.TemporaryDirectory() as scratch:
        setting = Setting(folder, Path(scratch), arguments.test_seconds, arguments.rehearse)
        for name in dict.fromkeys(names):
            print(f"{name}: {STAGES[name].purpose}", flush=True)
            steps = list(STAGES[name].steps(setting))
            if arguments.rehearse:
                steps = steps[: STAGES[name].rehearsed_steps]
            step_names |= {step.name for step in steps}
            if not run_stage(steps, setting, 60 * arguments.minutes):
                unfinished.append(name)

    print(f"The results are in {folder / REPORT_FILE}.")
    if unfinished:
        print(f"Out of time in: {' '.join(unfinished)}. Run the command again to go on.")
    outcomes = progress.latest("step")
    if any(outcomes[name].has_failed for name in step_names & outcomes.keys()):
        return 1
    return 3 if unfinished else 0


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that the running step is ended.
    sys.exit(main())
