"""Instructions that move values between registers and memory, or between a warp's lanes."""

import numpy as np

from tests.emulator import ptx
from tests.emulator.threads import WARP

ORDERING = {"acquire", "release", "acq_rel"}
_REDUCTIONS = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def _is_shared(instruction):
    (space,) = {"shared", "global"} & set(instruction.modifiers)
    return space == "shared"


def _synchronize(threads, instruction, address):
    """Applies the instruction's memory order, and tells whether its access is atomic."""
    modifiers, chosen = set(instruction.modifiers), threads.chosen()
    if modifiers & ORDERING:
        addresses = threads.address(address)[chosen]
        memory, stamps, addresses = threads.locate(_is_shared(instruction), chosen, addresses)
        for where in set(zip(stamps.tolist(), addresses.tolist(), strict=True)):
            if modifiers & {"acquire", "acq_rel"}:
                memory.acquire(*where)
            if modifiers & {"release", "acq_rel"}:
                memory.release(*where)
    return bool(modifiers & {"relaxed", "volatile", *ORDERING})


def _stored_type(instruction):
    """An integer type of the same size, since only the bits matter."""
    (type,) = instruction.types
    return type if type[0] == "s" else f"u{8 * ptx.DTYPES[type].itemsize}"


def _write_chosen(threads, targets, chosen, columns, type):
    values = np.zeros((threads.count, len(targets)), columns.dtype)
    values[chosen] = columns
    for target, column in zip(targets, values.T, strict=True):
        threads.write(target, column, type)


def load(threads, instruction):
    targets, address = map(ptx.as_vector, instruction.operands[:2])
    type, chosen = _stored_type(instruction), threads.chosen()
    if "param" in instruction.modifiers:
        return threads.write(targets, threads.read(address, type), type)
    size = len(targets) * ptx.DTYPES[type].itemsize
    kind = "atomic" if _synchronize(threads, instruction, address) else "read"
    addresses = threads.address(address)[chosen]
    loaded = threads.load(_is_shared(instruction), chosen, addresses, size, kind)
    _write_chosen(threads, targets, chosen, loaded.view(ptx.DTYPES[type]), type)


def store(threads, instruction):
    address, sources = map(ptx.as_vector, instruction.operands[:2])
    type, chosen = _stored_type(instruction), threads.chosen()
    values = np.stack([threads.read(source, type)[chosen] for source in sources], 1)
    kind = "atomic" if _synchronize(threads, instruction, address) else "write"
    threads.store(_is_shared(instruction), chosen, threads.address(address)[chosen], values, kind)


def update_atomically(threads, instruction):
    name, modifiers, (type,), operands, *_ = instruction
    targets, address, sources = map(ptx.as_vector, ("_",) * (name == "red") + operands)
    functions = {**_REDUCTIONS, "exch": lambda old, new: new}
    (function,) = (functions[each] for each in modifiers if each in functions)
    chosen = threads.chosen()
    values = np.stack([threads.read(source, type)[chosen] for source in sources], 1)
    found = np.empty_like(values)
    _synchronize(threads, instruction, address)
    addresses = threads.address(address)[chosen]
    memory, stamps, addresses = threads.locate(_is_shared(instruction), chosen, addresses)
    for index in range(len(chosen)):
        one = slice(index, index + 1)
        where = stamps[one], addresses[one]
        found[one] = memory.load(*where, values[one].nbytes, "atomic").view(values.dtype)
        memory.store(*where, function(found[one], values[one]).view("u1"), "atomic")
    if name == "atom":
        _write_chosen(threads, targets, chosen, found, type)


def copy_asynchronously(threads, instruction):
    """A copy's target holds NaN until the copy is waited for."""
    chosen, kind = threads.chosen(), instruction.modifiers[1]
    if kind == "commit_group":
        return threads.copies.commit(chosen)
    if kind == "wait_group":
        return threads.copies.wait(chosen, int(instruction.operands[0]))
    target, source, *sizes = instruction.operands
    targets, size = threads.address(target)[chosen], ptx.parse_constant(sizes[0])
    read_sizes = threads.read(sizes[-1], "u32")[chosen]
    is_read = read_sizes == size
    assert (is_read | (read_sizes == 0)).all(), read_sizes
    values = np.zeros((len(chosen), size), "u1")
    readers = chosen[is_read]
    values[is_read] = threads.load(False, readers, threads.address(source)[readers], size)
    threads.store(True, chosen, targets, np.full_like(values, 0xFF))
    threads.copies.start(
        chosen, lambda due: threads.store(True, chosen[due], targets[due], values[due])
    )


def move_matrices(threads, instruction):
    """ldmatrix and stmatrix. Eight lanes address the rows of each 8x8 matrix of 16-bit values."""
    is_load = instruction.name == "ldmatrix"
    registers, address = instruction.operands[:: 1 if is_load else -1]
    count, chosen = len(registers), threads.chosen()
    addressing = chosen[threads.lane[chosen] < 8 * count]
    rows = (True, addressing, threads.address(address)[addressing])

    def oriented(values):
        matrices = values.view("u2").reshape(-1, count, 8, 8)
        is_transposed = "trans" in instruction.modifiers
        return np.ascontiguousarray(matrices.swapaxes(2, 3) if is_transposed else matrices)

    if is_load:
        by_lane = oriented(threads.load(*rows, 16)).view("u4").reshape(-1, count, WARP)
        _write_chosen(threads, registers, chosen, by_lane.swapaxes(1, 2).reshape(-1, count), "b32")
    else:
        by_lane = [threads.read(each, "b32")[chosen].reshape(-1, WARP) for each in registers]
        threads.store(*rows, oriented(np.stack(by_lane, 1)).reshape(-1, 8))


def shuffle(threads, instruction):
    targets, source, *controls = instruction.operands[:4]
    step, packed = (threads.read(each, "s32") for each in controls)
    mode, lane, step, segment = instruction.modifiers[1], threads.lane, step & 31, packed >> 8 & 31
    limit = lane & segment | packed & 31 & ~segment
    other = {
        "up": lane - step,
        "down": lane + step,
        "bfly": lane ^ step,
        "idx": lane & segment | step & ~segment,
    }[mode]
    is_valid = other >= limit if mode == "up" else other <= limit
    values = threads.bits(source)[np.arange(threads.count) + np.where(is_valid, other - lane, 0)]
    for target, result in zip(targets.split("|"), (values, is_valid), strict=False):
        threads.write(target, result)


def reduce_lanes(threads, instruction):
    (_, name), (type,), (target, source, members) = instruction[1:4]
    is_member = threads.bits(members)[:, None] >> np.arange(WARP, dtype="u8") & 1 == 1
    own = threads.read(source, type)
    of_warp = np.repeat(own.reshape(-1, WARP), WARP, 0)
    neutral = 0 if name in ("add", "xor") else own[:, None]
    threads.write(target, _REDUCTIONS[name].reduce(np.where(is_member, of_warp, neutral), 1), type)


def elect(threads, instruction):
    threads.write(instruction.operands[0].split("|")[1], threads.lane == 0, "pred")


INSTRUCTIONS = {
    **{"ld": load, "st": store, "atom": update_atomically, "red": update_atomically},
    **{"cp": copy_asynchronously, "ldmatrix": move_matrices, "stmatrix": move_matrices},
    **{"shfl": shuffle, "redux": reduce_lanes, "elect": elect},
}
