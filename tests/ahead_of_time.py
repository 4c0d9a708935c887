"""Compiles Triton kernels for cards that are not here.

`compile_for` calls a function in a fresh process, where the interpreter is off and a stand-in
replaces Triton's CUDA driver. The function launches kernels as usual, on CPU or meta tensors.
Triton specialises and compiles each one just as it would on the card, and nothing runs.

    def launch_all(dtype):  # At the top level of a module under tests/.
        ...

    for kernel in compile_for([80, 90], launch_all, torch.bfloat16):
        assert kernel.spilled_bytes == 0
"""

import os
import pickle
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

# By compute capability: multiprocessors, and the shared memory that one program may have.
CARDS = {
    75: (40, 64 << 10),  # T4
    80: (108, 163 << 10),  # A100
    86: (82, 99 << 10),  # RTX 3090
    89: (128, 99 << 10),  # RTX 4090
    90: (132, 227 << 10),  # H100
    100: (148, 227 << 10),  # B200
    120: (170, 99 << 10),  # RTX 5090
}
SMALL_SHARED_BYTES = 99 << 10
GRID_LIMITS = (2**31 - 1, 65535, 65535)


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


def compile_for(capabilities, function, *arguments):
    """Lists the kernels that `function(*arguments)` compiles on each card, in order."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    with tempfile.TemporaryDirectory() as folder:
        exchange = Path(folder, "exchange.pickle")
        exchange.write_bytes(pickle.dumps((capabilities, function, arguments)))
        finished = subprocess.run(
            [sys.executable, "-m", "tests.ahead_of_time", exchange],
            cwd=Path(__file__).parents[1],
            env=environment,
            capture_output=True,
            text=True,
        )
        assert finished.returncode == 0, finished.stderr[-6000:]
        return [Compiled(*fields) for fields in pickle.loads(exchange.read_bytes())]


class StandInDriver:
    """Each capability is a device of its own, since Triton keeps its kernels by device."""

    def __init__(self, capability):
        self.capability = capability
        self.utils = self
        self.kernels = []

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self.capability, 32)

    def get_device_properties(self, device):
        multiprocessors, shared_bytes = CARDS[device]
        return {"multiprocessor_count": multiprocessors, "max_shared_mem": shared_bytes}

    def load_binary(self, name, binary, shared_bytes, device):
        return name, name, 0, 0, 1024  # Module, function, registers, spills and most threads.

    def unload_module(self, module):
        pass

    def launcher_cls(self, source, metadata):
        record = {"source": source, "metadata": metadata, "launches": 0}
        self.kernels.append(record)

        def launch(x, y, z, stream, function, packed, described, on_enter, on_exit, *arguments):
            assert len(arguments) == len(source.fn.arg_names)
            assert x <= GRID_LIMITS[0], x
            assert max(y, z) <= GRID_LIMITS[1], (y, z)
            record["launches"] += 1

        return launch


def _describe(source, metadata, launches):
    import triton
    from triton.runtime.cache import get_cache_manager

    files = get_cache_manager(metadata.hash)
    binary, ptx = (files.get_file(f"{metadata.name}.{kind}") for kind in ("cubin", "ptx"))

    def dump(tool, option):
        command = [tool.path, option, binary]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    usage = dump(triton.knobs.nvidia.cuobjdump, "--dump-resource-usage")
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    # LLVM sometimes leaves a stack slot that nothing stores to.
    if stack and "STL" not in dump(triton.knobs.nvidia.nvdisasm, "--print-code"):
        stack = 0
    names = source.fn.arg_names
    constants = {names[path[0]]: repr(value) for path, value in source.constants.items()}
    return (
        *(metadata.name, metadata.target.arch, constants),
        *(registers, stack, metadata.shared, Path(ptx).read_text(), launches),
    )


def _main(exchange):
    import triton

    capabilities, function, arguments = pickle.loads(exchange.read_bytes())
    described = []
    for capability in capabilities:
        driver = StandInDriver(capability)
        triton.runtime.driver.set_active(driver)
        function(*arguments)
        described += [_describe(**record) for record in driver.kernels]
    exchange.write_bytes(pickle.dumps(described))


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
