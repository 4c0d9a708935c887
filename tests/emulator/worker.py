"""Calls functions in a second process, since the tests' own has Triton's interpreter turned on."""

import functools
import importlib
import multiprocessing
import os
import threading
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple


class Compiled(NamedTuple):
    name: str
    capability: int
    constants: dict[str, str]  # The repr of each compile-time argument.
    registers: int
    spilled_bytes: int
    shared_bytes: int
    ptx: str
    launches: int

    def __repr__(self):  # Without the PTX, which would bury a failure's message.
        return f"{self.name} on sm_{self.capability} with {self.constants}"


def run_on(capabilities, function, *arguments):
    """Calls `function(*arguments)` on each emulated card, and lists what it returns."""
    return [_worker().submit(_run, each, function, arguments).result() for each in capabilities]


def compile_for(capabilities, function, *arguments):
    """Lists the kernels that `function(*arguments)` launches on each card. None of them runs."""
    jobs = [_worker().submit(_compile, each, function, arguments) for each in capabilities]
    return [kernel for job in jobs for kernel in job.result()]


@functools.cache
def _worker():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start)


def _start():
    def end_with_parent():  # If the tests are killed, nothing else would stop this process.
        multiprocessing.parent_process().join()
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    _driver()


def _driver():
    return importlib.import_module("tests.emulator.driver").DRIVER


def _prepare(capability, executes):
    """As for each test in the main process: a seed, full float32, and NaN in fresh buffers."""
    import torch

    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    _driver().activate(capability, executes)


def _run(capability, function, arguments):
    _prepare(capability, executes=True)
    return function(*arguments)


def _compile(capability, function, arguments):
    _prepare(capability, executes=False)
    function(*arguments)
    return [launcher.describe() for launcher in _driver().launches]
