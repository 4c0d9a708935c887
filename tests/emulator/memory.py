"""Memory that checks every access for its bounds, its alignment and races.

Each byte remembers the *stamp* of its last read, write and atomic update: the program, the number
of barriers that the program had passed, and the warp. Two accesses are concurrent if they come from
different programs, or from different warps between the same two barriers. So a race is found
whichever order the warps happen to run in. A release and an acquire of one address order two
programs, which is tracked with vector clocks.
"""

from collections import defaultdict

import numpy as np

# Each region starts at a multiple of 2^40, so that no stray offset reaches another region.
REGION_SHIFT = 40
PROGRAM, BARRIER = 1 << 32, 1 << 8  # A stamp's units. Its low byte is the warp; 0 is no access.
_MANY_WARPS, _MANY_PROGRAMS = BARRIER - 1, 1 << 62
_CONFLICTS = {
    "read": ("write", "atomic"),
    "write": ("read", "write", "atomic"),
    "atomic": ("read", "write"),
}


class Fault(AssertionError):
    """A kernel did what would crash, hang or give varying results on a card."""


class Memory:
    def __init__(self, name, bounds):
        """Region i holds the addresses from `bounds[i][0]` to `bounds[i][1]`, plus i << 40."""
        self.name = name
        self.lows, self.highs = np.array(bounds, "i8").T
        self.starts = np.cumsum([0, *(-(-self.highs // 16) * 16)])
        self.bytes = np.full(self.starts[-1], 0xFF, "u1")  # NaN in every float type.
        self.stamps = defaultdict(lambda: np.zeros(len(self.bytes), "i8"))
        # A clock maps each program to its stamp at its latest release that is known.
        self.released = defaultdict(dict)  # By address.
        self.acquired = defaultdict(dict)  # By program.

    def release(self, stamp, address):
        self.released[address] = _join(
            self.released[address], self.acquired[stamp // PROGRAM], {stamp // PROGRAM: stamp}
        )

    def acquire(self, stamp, address):
        program = stamp // PROGRAM
        self.acquired[program] = _join(self.acquired[program], self.released[address])

    def region(self, index):
        return self.bytes[self.starts[index] :][self.lows[index] : self.highs[index]]

    def load(self, stamps, addresses, size, kind="read"):
        """Gives `size` bytes for each address."""
        rows = self._find_rows(addresses, size)
        self._record(kind, rows, np.repeat(stamps[:, None], size, 1))
        return self.bytes.reshape(-1, size)[rows]

    def store(self, stamps, addresses, values, kind="write"):
        size = values.shape[1]
        rows, table = self._find_rows(addresses, size), self.bytes.reshape(-1, size)
        # Warps that hold copies of a value may all store it, so only a change counts as a write.
        self._record(kind, rows, stamps[:, None] * (table[rows] != values))
        table[rows] = values
        if (table[rows] != values).any():
            raise Fault(f"a race in {self.name} memory: different values stored to one address")

    def _find_rows(self, addresses, size):
        regions, offsets = addresses >> REGION_SHIFT, addresses & ((1 << REGION_SHIFT) - 1)
        known = regions.clip(0, len(self.lows) - 1)
        is_inside = (self.lows[known] <= offsets) & (offsets + size <= self.highs[known])
        if not (is_inside & (regions == known)).all():
            raise Fault(f"an access out of bounds in {self.name} memory")
        if (offsets % size).any():
            raise Fault(f"a misaligned access in {self.name} memory")
        return (self.starts[regions] + offsets) // size

    def _record(self, kind, rows, stamps):
        size = stamps.shape[1]
        for other in self.stamps.keys() & _CONFLICTS[kind]:
            earlier = self.stamps[other].reshape(-1, size)[rows]
            suspects = _are_concurrent(earlier, stamps)
            pairs = set(zip(earlier[suspects].tolist(), stamps[suspects].tolist(), strict=True))
            if not all(self._was_released(*pair) for pair in pairs):
                raise Fault(f"a race in {self.name} memory: {kind} after {other}")
        table = self.stamps[kind].reshape(-1, size)
        table[rows] = _merge(table[rows], stamps)
        # Where several threads share an address, the assignment kept only one of their stamps.
        lost = _are_concurrent(table[rows], stamps).any(1)
        table[rows[lost]] = _merge(table[rows[lost]], stamps[lost])

    def _was_released(self, earlier, later):
        clock = self.acquired[later // PROGRAM]
        if earlier == _MANY_PROGRAMS:  # Which ones is forgotten, so any acquire has to do.
            return bool(clock)
        release = clock.get(earlier // PROGRAM, 0)
        return earlier == release or earlier // BARRIER < release // BARRIER


def _join(*clocks):
    return {key: max(clock.get(key, 0) for clock in clocks) for key in set().union(*clocks)}


def _are_concurrent(earlier, later):
    difference = earlier ^ later
    is_unordered = (difference >= PROGRAM) | ((difference > 0) & (difference < BARRIER))
    return is_unordered & (earlier != 0) & (later != 0)


def _merge(earlier, later):
    """A stamp that is concurrent with every later one that either of these is."""
    both = np.where(earlier ^ later >= PROGRAM, _MANY_PROGRAMS, later | _MANY_WARPS)
    return np.where(_are_concurrent(earlier, later), both, np.where(later != 0, later, earlier))
