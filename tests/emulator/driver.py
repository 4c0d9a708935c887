"""Stands in for Triton's CUDA driver. Import it before triton, whose interpreter it turns off."""

import ctypes
import functools
import os
import re
import subprocess
from collections import Counter, deque
from pathlib import Path

import numpy as np
import torch

from tests.emulator import ptx
from tests.emulator.cards import CARDS, GRID_LIMITS
from tests.emulator.memory import REGION_SHIFT, Fault, Memory
from tests.emulator.scheduler import run_launch
from tests.emulator.worker import Compiled

os.environ.pop("TRITON_INTERPRET", None)

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import get_cache_manager

# Triton keeps to the knob, while the variable lets CPU tensors into the library's back end.
triton.knobs.runtime.interpret = False
os.environ["TRITON_INTERPRET"] = "1"

# A launcher may be given bare addresses, so the extents of the latest tensors are noted.
_extents = deque(maxlen=256)


def _noting_data_ptr(tensor, data_ptr=torch.Tensor.data_ptr):
    address = data_ptr(tensor)
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    elements = 1 + sum((size - 1) * stride for size, stride in axes) if tensor.numel() else 0
    _extents.append((address, address + elements * tensor.element_size()))
    return address


class Driver:
    """Each capability is a device of its own, since Triton keeps its kernels by device."""

    def __init__(self):
        self.utils = self
        self.capability, self.executes = None, False
        self.launches = Counter()  # By `Launcher`.

    def activate(self, capability, executes):
        self.capability, self.executes = capability, executes
        self.launches.clear()
        torch.Tensor.data_ptr = _noting_data_ptr
        triton.runtime.driver.set_active(self)

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_device_properties(self, device):
        multiprocessors, shared_bytes = CARDS[device]
        return {"multiprocessor_count": multiprocessors, "max_shared_mem": shared_bytes}

    def load_binary(self, name, binary, shared_bytes, device):
        return name, name, 0, 0, 1024  # Module, function, registers, spills and most threads.

    def unload_module(self, module):
        pass

    def launcher_cls(self, source, metadata):
        return Launcher(source, metadata)


DRIVER = Driver()


class Launcher:
    def __init__(self, source, metadata):
        self.source, self.metadata = source, metadata
        files = get_cache_manager(metadata.hash)
        self.binary = files.get_file(f"{metadata.name}.cubin")
        self.ptx = Path(files.get_file(f"{metadata.name}.ptx")).read_text()

    def __call__(self, x, y, z, stream, function, packed, described, on_enter, on_exit, *arguments):
        grid, metadata = (x, y, z), self.metadata
        assert all(size <= most for size, most in zip(grid, GRID_LIMITS, strict=True)), grid
        typed = list(_flatten(tuple(self.source.signature.values()), arguments))
        DRIVER.launches[self] += 1
        if DRIVER.executes:
            tensors = _Tensors([value for type, value in typed if type[0] == "*"])
            bits = [tensors.translate(v) if t[0] == "*" else _to_bits(v, t) for t, v in typed]
            try:
                code = _parse(self.ptx)
                run_launch(code, grid, metadata.num_warps, metadata.shared, bits, tensors.memory)
            except Fault as fault:
                raise Fault(f"{metadata.name} on sm_{DRIVER.capability}: {fault}") from None
            tensors.copy_back()

    def describe(self):
        def dump(tool, option):
            command = [tool.path, option, self.binary]
            return subprocess.run(command, capture_output=True, text=True, check=True).stdout

        usage = dump(triton.knobs.nvidia.cuobjdump, "--dump-resource-usage")
        registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
        # LLVM sometimes leaves a stack slot that nothing stores to.
        if stack and "STL" not in dump(triton.knobs.nvidia.nvdisasm, "--print-code"):
            stack = 0
        names, metadata = self.source.fn.arg_names, self.metadata
        constants = {names[path[0]]: repr(value) for path, value in self.source.constants.items()}
        return Compiled(
            *(metadata.name, metadata.target.arch, constants),
            *(registers, stack, metadata.shared, self.ptx, DRIVER.launches[self]),
        )


_parse = functools.cache(ptx.parse)


def _flatten(types, values):
    """The run-time arguments with their types, and addresses in place of tensors."""
    for type, value in zip(types, values, strict=True):
        if isinstance(type, tuple):
            yield from _flatten(type, value)
        elif type != "constexpr":
            yield type, value.data_ptr() if isinstance(value, torch.Tensor) else value


def _to_bits(value, type):
    if type[0] not in "iu":
        return int(ptx.encode(np.array([value]), type.replace("fp", "f"))[0])
    width = int(type[1:])
    assert -(2 ** (width - 1)) <= value < 2 ** (width - (type[0] == "i" and width > 1)), value
    return value % 2**64


class _Tensors:
    """A launch's tensors as global memory. Those that overlap share a region."""

    def __init__(self, addresses):
        # An address may have been an earlier tensor's too, so only its latest uses count.
        uses, extents = Counter(addresses), []
        for start, end in reversed(_extents):
            if uses[start] > 0:
                uses[start] -= 1
                extents.append([start, end])
        self.regions = [[0, 0]]  # Null pointers lead here.
        for start, end in sorted(extents):
            if start < self.regions[-1][1]:
                self.regions[-1][1] = max(self.regions[-1][1], end)
            elif start < end:
                self.regions.append([start, end])
        self.memory = Memory("global", [(s % 256, s % 256 + e - s) for s, e in self.regions])
        self.views = [
            np.frombuffer((ctypes.c_char * (end - start)).from_address(start), "u1")
            for start, end in self.regions[1:]
        ]
        for index, view in enumerate(self.views, 1):
            self.memory.region(index)[:] = view

    def translate(self, address):
        for index, (start, end) in enumerate(self.regions):
            if start <= address < end:
                return (index << REGION_SHIFT) + start % 256 + address - start
        return 0

    def copy_back(self):
        for index, view in enumerate(self.views, 1):
            view[:] = self.memory.region(index)
