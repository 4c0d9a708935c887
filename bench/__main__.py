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
from bench.tables import describe_result

# The options that a report's command repeats, since they change what is measured.
RECORDED_OPTIONS = "name mode threads device without seconds seed count max_gflop"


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
    add("--count", type=int, help="of the sweep's shapes (default: the suite's)")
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
    for name in dict.fromkeys(arguments.suites or suite_names()):
        suite = load_suite(name)
        if device not in suite.devices:
            continue
        count = suite.count if arguments.count is None else arguments.count
        settings = Settings(device, arguments.seed, count, arguments.max_gflop)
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
    for option in RECORDED_OPTIONS.split():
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
            print(f"{job.label}: {job.workload.shape} [{'; '.join(job.workload.contenders)}]")
        return 0

    return run(jobs, arguments)


def run(jobs: Sequence[Job], arguments: argparse.Namespace) -> int:
    """Saves each result as it comes. Then prints each suite's tables, and publishes if asked."""
    arguments.output.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=arguments.output))
    print(f"Saving in {folder}")
    reports: dict[str, Report] = {}

    def record(job: Job) -> None:
        results = [other.result for other in jobs if other.suite == job.suite and other.result]
        command, machine = command_for(job.suite, arguments), describe_machine(job.device, results)
        reports[job.suite] = Report(job.suite, job.device, command, machine, results)
        reports[job.suite].save(folder)
        print(f"\n{job.label}: {describe_result(results[-1])} ", end="", flush=True)

    status = run_jobs(jobs, record, shlex.split(arguments.pytest))
    for suite, report in reports.items():
        # Saving rounds the times, and the tables must match those made from the file later.
        saved = Report.load(folder / f"{report.name}.jsonl")
        text = f"## {suite}\n\n{render(saved)}\n"
        (folder / f"{report.name}.md").write_text(text, encoding="utf-8")
        print(f"\n{text}")
    if arguments.publish:
        unfinished = {job.suite for job in jobs if not job.has_ended_well}
        publish(report for suite, report in reports.items() if suite not in unfinished)
        if unfinished:
            print(f"Not published, as they failed or were cut short: {', '.join(unfinished)}.")
            print(f"`python -m bench.publish {folder}` publishes what they measured.")
    return status


if __name__ == "__main__":
    sys.exit(main())
