"""mma and wgmma. The layouts are those of the PTX ISA's chapters on matrix instructions.

A warp's lanes form 8 groups of 4. A register holds 8 rows, one for each group, and 16 bytes of each
row, 4 for each lane of the group. Arrays here have the active warps on their first axis.
"""

import numpy as np

from tests.emulator import ptx
from tests.emulator.memory import Fault
from tests.emulator.threads import WARP

_SWIZZLE_BYTES = np.array([16, 128, 64, 32])  # By a descriptor's mode; 16 is no swizzle.


def _decode_words(words, type):
    """The last axis of 32-bit words becomes one of values."""
    values = ptx.decode(words, type if type == "tf32" else f"{type}x2")
    return values.reshape(*words.shape[:-1], -1).astype("f8")


def _read_factor(threads, registers, type, row_blocks):
    """(warps, 8 * row_blocks, K). Registers go down the rows first, and then along K."""
    words = np.stack([threads.bits(each)[threads.chosen()] for each in registers])
    words = words.reshape(-1, row_blocks, words.shape[1] // WARP, 8, 4).transpose(2, 1, 3, 0, 4)
    return _decode_words(words.reshape(len(words), 8 * row_blocks, -1), type)


def _accumulate(threads, targets, sources, a, b, keeps=True):
    """Adds a @ b.T. Four registers hold 16 rows of 8 columns, and a lane has two adjacent ones."""
    chosen, products = threads.chosen(), a @ b.swapaxes(1, 2)
    by_register = products.reshape(len(a), 2, 8, -1, 4, 2).transpose(3, 1, 5, 0, 2, 4)
    sums = np.where(keeps, [threads.read(each, "f32") for each in sources], 0).astype("f8")
    sums[:, chosen] += by_register.reshape(len(targets), -1)
    for target, values in zip(targets, sums, strict=True):
        threads.write(target, values, "f32")


def multiply_in_warp(threads, instruction):
    (sum_type, type, *_), (targets, a, b, sources) = instruction.types, instruction.operands
    assert sum_type == "f32", sum_type
    factors = _read_factor(threads, a, type, 2), _read_factor(threads, b, type, 1)
    _accumulate(threads, targets, sources, *factors)


def _read_shared_factor(threads, descriptor, type, first_rows, rows, is_transposed):
    """(warps, rows, K), from the 16-byte chunks that a matrix descriptor points at."""
    leaders = threads.chosen()[::WARP]
    descriptor = threads.bits(descriptor)[leaders].view("i8")[:, None, None]
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    width, first_rows = _SWIZZLE_BYTES[descriptor >> 62 & 3], np.reshape(first_rows, (-1, 1, 1))
    if is_transposed:  # A chunk holds 8 rows of one term.
        term, byte = np.arange(16)[:, None], 2 * (first_rows + np.arange(0, rows, 8))
        leading, stride = np.where(width == 16, (stride, leading), (leading, stride))
        offsets = byte % width + byte // width * leading + term % 8 * width + term // 8 * stride
    else:  # A row has two chunks.
        row, chunk = first_rows + np.arange(rows)[:, None], np.arange(2)
        offsets = row % 8 * width + row // 8 * stride + chunk * np.where(width == 16, leading, 16)
    addresses = start + offsets
    addresses = (addresses ^ (addresses >> 7 & width // 16 - 1) << 4).ravel()
    readers = np.repeat(leaders, len(addresses) // len(leaders))
    chunks = threads.load(True, readers, addresses, 16)

    def read_again(due):  # The tensor cores may read at any time until they are waited for.
        if (threads.load(True, readers[due], addresses[due], 16) != chunks[due]).any():
            raise Fault("a race in shared memory: a factor changed under a running wgmma")

    threads.products.start(readers, read_again)
    values = _decode_words(chunks.view("u4").reshape(len(leaders), offsets.shape[1], -1), type)
    return values.swapaxes(1, 2) if is_transposed else values


def multiply_in_warp_group(threads, instruction):
    kind, chosen = instruction.modifiers[0], threads.chosen()
    if kind == "commit_group":
        threads.products.commit(chosen)
    elif kind == "wait_group":
        threads.products.wait(chosen, int(instruction.operands[0]))
    elif kind != "fence":
        (sum_type, type, _), (sums, a, b, keeps, *flags) = instruction.types, instruction.operands
        assert (sum_type, *flags[:2]) == ("f32", "1", "1"), "a negated factor, or 16-bit sums"
        transposed = [flag == "1" for flag in flags[2:]] or [False]  # Of a if it is shared, and b.
        if isinstance(a, tuple):
            a = _read_factor(threads, a, type, 2)
        else:
            first_rows = threads.warp[chosen[::WARP]] % 4 * 16
            a = _read_shared_factor(threads, a, type, first_rows, 16, transposed[0])
        b = _read_shared_factor(threads, b, type, 0, 2 * len(sums), transposed[-1])
        _accumulate(threads, sums, sums, a, b, threads.read(keeps, "pred"))


INSTRUCTIONS = {"mma": multiply_in_warp, "wgmma": multiply_in_warp_group}
