"""Times fastconvlstm beside its peers, then prints and saves the tables of ratios."""

import argparse
import fnmatch
import shlex
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from bench.jobs import Job, run_jobs
from bench.publish import publish
from bench.registry import Settings, load_suite, render, suite_names
from bench.report import ROOT, Report, describe_machine

SWEEP_OPTIONS = ("seed", "count", "max_gflop")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(suite_names())} (default: all)")
    add("--name", nargs="+", default=["*"], help="only these workloads; wildcards work")
    add("--mode", nargs="+", default=["*"], help="only these modes, such as inference or training")
    add("--threads", nargs="+", type=int, help="CPU thread counts (default: the suite's)")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--without", nargs="+", default=[], metavar="PEER", help="leave out peers, as in 'comp*'")
    add("--seconds", type=float, help="time for each workload's rounds (default: the suite's)")
    add("--seed", type=int, default=Settings.seed, help="of the sweep's shapes")
    add("--count", type=int, default=Settings.count, help="of the sweep's shapes")
    add("--max-gflop", type=float, default=Settings.max_gflop, help="cap on a sweep call's work")
    add("--list", action="store_true", help="name the selected workloads, and run nothing")
    add("--output", type=Path, default=ROOT / "runs" / "bench", help="each run gets a folder here")
    add("--publish", action="store_true", help="also update bench/results, the docs and the chart")
    add("--pytest", default="", metavar="ARGS", help="for pytest, as in --pytest='-x -v'")
    return parser


def select_jobs(arguments: argparse.Namespace) -> Iterator[Job]:
    def matches(text: str, patterns: Sequence[str]) -> bool:
        return any(fnmatch.fnmatchcase(text.lower(), pattern.lower()) for pattern in patterns)

    device = arguments.device
    settings = Settings(device, *(getattr(arguments, option) for option in SWEEP_OPTIONS))
    for name in dict.fromkeys(arguments.suites or suite_names()):
        suite = load_suite(name)
        if device not in suite.devices:
            continue
        workloads = [
            workload.without(lambda peer: matches(peer, arguments.without))
            for workload in suite.workloads(settings)
            if matches(workload.name, arguments.name) and matches(workload.mode, arguments.mode)
        ]
        seconds = suite.seconds if arguments.seconds is None else arguments.seconds
        for threads in arguments.threads or (suite.threads if device == "cpu" else [1]):
            for workload in workloads:
                yield Job(name, workload, device, threads, seconds, suite.measures)


def command_for(suite: str, arguments: argparse.Namespace) -> str:
    """The shortest command that repeats one suite of this run."""
    words, defaults = [suite], build_parser().parse_args([])
    options = ("name", "mode", "threads", "device", "without", "seconds", *SWEEP_OPTIONS)
    for option in options:
        value = getattr(arguments, option)
        if value != getattr(defaults, option):
            values = value if isinstance(value, list) else [value]
            words += [f"--{option.replace('_', '-')}", *map(str, values)]
    return f"python -m bench {shlex.join(words)}"


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    arguments = parser.parse_args(argv)
    if unknown := set(arguments.suites) - set(suite_names()):
        parser.error(f"SUITE: expected some of {suite_names()}, got {sorted(unknown)}")
    if min(arguments.threads or [1]) < 1:
        parser.error(f"--threads: expected positive counts, got {arguments.threads}")
    if not 0.5 <= arguments.max_gflop <= 10_000:
        parser.error(f"--max-gflop: expected 0.5 to 10000, got {arguments.max_gflop}")
    if arguments.device == "cuda" and not (arguments.list or torch.cuda.is_available()):
        parser.error("--device cuda: torch finds no CUDA device")
    jobs = list(select_jobs(arguments))
    if not jobs:
        parser.error("no workload matches; --list with fewer options names them")
    if arguments.list:
        for job in jobs:
            print(f"{job.label}: {job.workload.shape} [{', '.join(job.workload.contenders)}]")
        return 0

    status = run_jobs(jobs, shlex.split(arguments.pytest))
    arguments.output.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=arguments.output))
    for suite in dict.fromkeys(job.suite for job in jobs if job.result):
        results = [job.result for job in jobs if job.suite == suite and job.result]
        machine = describe_machine(arguments.device, results)
        report = Report(suite, arguments.device, command_for(suite, arguments), machine, results)
        report.save(folder)
        text = f"## {suite}\n\n{render(report)}\n"
        (folder / f"{report.name}.md").write_text(text, encoding="utf-8")
        print(f"\n{text}")
    print(f"Saved in {folder}")
    if arguments.publish and status == 0:
        publish([folder])
    elif arguments.publish:
        print(
            f"Not published, as the run failed. `python -m bench.publish {folder}` does so anyway."
        )
    return status


if __name__ == "__main__":
    sys.exit(main())
