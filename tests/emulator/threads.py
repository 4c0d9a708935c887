"""The state of the threads of several programs. A register is an array with an entry for each."""

import numpy as np

from tests.emulator import ptx
from tests.emulator.memory import PROGRAM, REGION_SHIFT, Memory

WARP = 32


class Threads:
    def __init__(self, programs, grid, size, parameters, global_memory, shared_bytes):
        self.count = len(programs) * size
        self.size = size  # Of one program.
        self.slot, in_program = np.divmod(np.arange(self.count), size)
        self.lane = in_program % WARP
        self.warp = in_program // WARP
        program = np.array(programs)[self.slot]
        self.stamps = (program + 1) * PROGRAM + self.warp
        self.global_memory = global_memory
        self.shared_memory = Memory("shared", [(0, shared_bytes)] * len(programs))
        self.copies, self.products = InFlight(self.count), InFlight(self.count)
        self.active = None  # A mask of the threads that execute the instruction; None for all.

        known = {"%tid.x": in_program, "%laneid": self.lane, "global_smem": 0, **parameters}
        indices = np.unravel_index(program, grid, order="F")
        for axis, index, extent in zip("xyz", indices, grid, strict=True):
            known |= {f"%ctaid.{axis}": index, f"%nctaid.{axis}": extent}
        self.registers = {name: np.full(self.count, value, "u8") for name, value in known.items()}

    def bits(self, operand):
        if isinstance(operand, tuple):
            (operand,) = operand
        if operand not in self.registers:
            if operand.startswith("!"):
                return (self.bits(operand[1:]) == 0).astype("u8")
            constant = ptx.parse_constant(operand)
            value = 2**64 - 1 if constant is None else constant  # An unwritten register is NaN.
            self.registers[operand] = np.full(self.count, value, "u8")
        return self.registers[operand]

    def read(self, operand, type):
        return ptx.decode(self.bits(operand), type)

    def write(self, operand, values, type="b64"):
        (name,), bits = ptx.as_vector(operand), ptx.encode(values, type)
        if self.active is not None:
            bits = np.where(self.active, bits, self.bits(name))
        self.registers[name] = bits

    def chosen(self):
        """The indices of the active threads."""
        return np.arange(self.count) if self.active is None else np.flatnonzero(self.active)

    def address(self, operand):
        return sum(self.bits(term) for term in operand).view("i8")

    def locate(self, is_shared, chosen, addresses):
        """The memory, and the stamps and addresses that its methods take."""
        if not is_shared:
            return self.global_memory, self.stamps[chosen], addresses
        in_own_region = addresses & 0xFFFFFFFF | self.slot[chosen] << REGION_SHIFT
        return self.shared_memory, self.stamps[chosen], in_own_region

    def load(self, is_shared, chosen, addresses, size, kind="read"):
        memory, *where = self.locate(is_shared, chosen, addresses)
        return memory.load(*where, size, kind)

    def store(self, is_shared, chosen, addresses, values, kind="write"):
        memory, *where = self.locate(is_shared, chosen, addresses)
        memory.store(*where, np.ascontiguousarray(values).view("u1"), kind)


class InFlight:
    """Asynchronous operations, which finish as late as they may: when they are waited for."""

    def __init__(self, count):
        self.commits = np.zeros(count, "i8")
        self.pending = []

    def start(self, chosen, finish):
        """`finish` will be given a mask over `chosen`."""
        self.pending.append((chosen, self.commits[chosen], np.ones(len(chosen), bool), finish))

    def commit(self, chosen):
        self.commits[chosen] += 1

    def wait(self, waiting, groups_left):
        finished_groups = np.zeros_like(self.commits)
        finished_groups[waiting] = self.commits[waiting] - groups_left
        for chosen, groups, is_running, finish in self.pending:
            is_due = is_running & (groups < finished_groups[chosen])
            if is_due.any():
                finish(is_due)
                is_running &= ~is_due
        self.pending = [each for each in self.pending if each[2].any()]
