"""Runs a launch: all threads that are at the same instruction execute it together."""

import math

import numpy as np

from tests.emulator import arithmetic, tensor_cores, transfers
from tests.emulator.memory import BARRIER, Fault
from tests.emulator.threads import WARP, Threads

THREADS_AT_ONCE = 4096  # Enough to hide NumPy's cost for each call.
MOST_INSTRUCTIONS = 2_000_000
_WARP_WIDE = {"shfl", "redux", "elect", "ldmatrix", "stmatrix", "mma", "wgmma"}


def _is_barrier(instruction):
    return instruction.name in ("bar", "barrier") and "warp" not in instruction.modifiers


def _pass_barrier(threads, instruction):
    if _is_barrier(instruction):
        assert len(instruction.operands) == 1, "a barrier for only some of the warps"
        threads.stamps[threads.chosen()] += BARRIER


_INSTRUCTIONS = {
    **arithmetic.INSTRUCTIONS,
    **transfers.INSTRUCTIONS,
    **tensor_cores.INSTRUCTIONS,
    **dict.fromkeys(("bar", "barrier"), _pass_barrier),
    **dict.fromkeys(("fence", "membar", "prefetch"), lambda threads, instruction: None),
}


def run_launch(code, grid, warps, shared_bytes, arguments, global_memory):
    """`arguments` are the bits of the parameters. Triton's scratch pointers after them are null."""
    parameters = dict.fromkeys(code.parameters, 0)
    parameters.update(zip(code.parameters, arguments, strict=False))
    programs, size = range(math.prod(grid)), warps * WARP
    # Programs that may wait for earlier ones run one after another.
    may_wait = any(transfers.ORDERING.intersection(each.modifiers) for each in code.instructions)
    at_once = 1 if may_wait else THREADS_AT_ONCE // size
    with np.errstate(all="ignore"):
        for first in programs[::at_once]:
            some = programs[first : first + at_once]
            _run(code, Threads(some, grid, size, parameters, global_memory, shared_bytes))


def _run(code, threads):
    # Masks of threads, by the position of their next instruction.
    ready, waiting = {0: np.ones(threads.count, bool)}, {}

    def send(mask, position):
        if mask.any():
            ready[position] = mask | ready[position] if position in ready else mask

    for _ in range(MOST_INSTRUCTIONS):
        if not ready:
            break
        position = min(ready)  # Those that are behind go first, so that branches join up again.
        mask, instruction = ready.pop(position), code.instructions[position]
        if _is_barrier(instruction) or instruction.name in _WARP_WIDE:
            together = threads.size if _is_barrier(instruction) else WARP
            arrived = mask | waiting.get(position, False)
            mask = np.repeat(arrived.reshape(-1, together).all(1), together)
            waiting[position] = arrived & ~mask
        active = mask & threads.read(instruction.guard, "pred") if instruction.guard else mask
        if instruction.name in ("bra", "ret"):
            if instruction.name == "bra":
                send(active, code.labels[instruction.operands[0]])
            mask = mask & ~active
        elif count := np.count_nonzero(active):
            threads.active = None if count == threads.count else active
            _execute(threads, instruction)
        send(mask, position + 1)
    else:
        raise Fault(f"a hang: no end after {MOST_INSTRUCTIONS} instructions")
    for position, mask in waiting.items():
        if mask.any():
            raise Fault(f"a hang: only some threads reach `{code.instructions[position].text}`")


def _execute(threads, instruction):
    try:
        _INSTRUCTIONS[instruction.name](threads, instruction)
    except Fault as fault:
        raise Fault(f"{fault}, at `{instruction.text}`") from None
    except Exception as error:
        raise NotImplementedError(f"the emulator cannot run `{instruction.text}`") from error
