"""Runs steps as processes, within their time limits, and saves what each leaves."""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import time
from collections.abc import Sequence
from dataclasses import replace

import pytest

from bench.card.progress import (
    FAILED,
    LOG_FILE,
    MOST_DETAIL,
    PASSED,
    SKIPPED,
    TIMED_OUT,
    Outcome,
    Progress,
    still_to_do,
)
from bench.card.report import write_report
from bench.card.stages import Setting, Step
from bench.report import ROOT, Report


def run_stage(steps: Sequence[Step], setting: Setting, seconds: float) -> bool:
    """Runs the steps that have not passed yet. Returns False if the stage's time ran out."""
    progress, deadline = Progress(setting.folder), time.monotonic() + seconds
    to_do = still_to_do(
        (step for step in steps if not step.is_setup),
        lambda step: step.name,
        progress.statuses("step"),
    )
    for step in [step for step in steps if step.is_setup and to_do] + to_do:
        seconds_left = deadline - time.monotonic()
        print(f"  {step.name}: ", end="", flush=True)
        outcome = run_step(step, setting, min(step.seconds, seconds_left))
        _keep_reports(setting)
        is_cut_short = outcome.status == TIMED_OUT and seconds_left < step.seconds
        if not is_cut_short:
            progress.add(outcome)
        write_report(setting.folder)
        status = "cut short" if is_cut_short else outcome.status
        print(f"{status} after {outcome.seconds:.0f} s", flush=True)
        if outcome.status != PASSED:
            print("".join(f"    {line}\n" for line in outcome.detail.splitlines()[-8:]), end="")
        if is_cut_short or (step.is_setup and outcome.status != PASSED):
            return not is_cut_short
    return True


def run_step(step: Step, setting: Setting, seconds: float) -> Outcome:
    if absent := [command[0] for command in step.commands if not shutil.which(command[0])]:
        return Outcome("step", step.name, SKIPPED, detail=f"{absent[0]} is not installed")
    start, status = time.monotonic(), PASSED
    environment = os.environ | {"PYTHONUNBUFFERED": "1"} | step.environment
    with (setting.folder / LOG_FILE).open("a+b", buffering=0) as log:
        for command in step.commands:
            log.write(f"\n$ {shlex.join(command)}\n".encode())
            first_byte = log.tell()
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                preexec_fn=os.setpgrp,  # So that its workers and compilers can be ended with it.
            )
            status = _wait(process, start + seconds - time.monotonic())
            if status != PASSED:
                break
        log.seek(max(first_byte, log.seek(0, os.SEEK_END) - MOST_DETAIL))
        detail = log.read().decode(errors="replace").strip()
    return Outcome("step", step.name, status, time.monotonic() - start, detail)


def _wait(process: subprocess.Popen[bytes], seconds: float) -> str:
    try:
        code = process.wait(max(seconds, 0))
    except subprocess.TimeoutExpired:
        return TIMED_OUT
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    # No test is left to collect if all passed before a run was cut short.
    return PASSED if code in (0, pytest.ExitCode.NO_TESTS_COLLECTED) else FAILED


def _keep_reports(setting: Setting) -> None:
    """Merges what a benchmark has saved, finished or not, into its suite's one report."""
    for path in setting.scratch.glob("reports/*/*.jsonl"):
        new, kept = Report.load(path), setting.folder / path.name
        earlier = Report.load(kept).results if kept.exists() else []
        results = {(each.name, each.mode, each.threads): each for each in [*earlier, *new.results]}
        replace(new, command="python -m bench.card", results=[*results.values()]).save(
            setting.folder
        )
        path.unlink()
