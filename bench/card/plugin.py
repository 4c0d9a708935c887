"""A pytest plug-in that limits each test's time, saves its outcome, and skips those that passed.

A kernel that hangs cannot be interrupted, and after a bad address every CUDA call fails. So either
ends the worker's process. pytest-xdist then reports that test as failed, and starts another worker.
"""

import faulthandler
import os
import sys
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from bench.card.progress import MOST_DETAIL, Outcome, Progress, still_to_do


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--card-folder", type=Path, help="where the outcomes are kept")
    parser.addoption("--test-seconds", type=float, help="the limit for each test")


def pytest_configure(config: pytest.Config) -> None:
    is_worker = hasattr(config, "workerinput")
    config.pluginmanager.register(Worker(config) if is_worker else Recorder(config))


class Recorder:
    def __init__(self, config: pytest.Config) -> None:
        self.progress = Progress(config.getoption("card_folder"))
        # Read once, since a worker that starts late must collect the same tests as the others.
        self.statuses = self.progress.statuses("test")

    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["statuses"] = self.statuses

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            detail = report.longreprtext[-MOST_DETAIL:]
            self.progress.add(
                Outcome("test", report.nodeid, report.outcome, report.duration, detail)
            )


class Worker:
    def __init__(self, config: Any) -> None:
        self.statuses, self.seconds = config.workerinput["statuses"], config.option.test_seconds
        self.stderr = os.dup(2)  # Before a test's output is captured.

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = still_to_do(items, lambda item: item.nodeid, self.statuses)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        faulthandler.dump_traceback_later(self.seconds, exit=True, file=self.stderr)
        try:
            return (yield)
        finally:
            faulthandler.cancel_dump_traceback_later()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, object, object]:
        try:
            return (yield)
        except Exception as error:
            if _is_device_lost():
                os.write(self.stderr, f"The device was lost after {error!r}\n".encode())
                os._exit(1)
            raise


def _is_device_lost() -> bool:
    torch = sys.modules.get("torch")  # The controller starts seconds sooner without it.
    try:
        if torch and torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False
