"""Launches a kernel with little Python time, and compiles it once whatever its sizes are."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.runtime import driver

# Triton reads this when a kernel is defined, so it holds for the life of the process.
INTERPRETED: bool = triton.knobs.runtime.interpret
VECTOR_BYTES = 16
VECTOR = 8  # Elements that fill a whole number of vectors in every dtype.


class Card(NamedTuple):
    major: int  # Of the compute capability.
    multiprocessors: int


def current_card() -> Card:
    """The card of the current device. The interpreter counts as an H100."""
    return Card(9, 132) if INTERPRETED else _describe_card(driver.active.get_current_device())


@functools.cache
def _describe_card(device: int) -> Card:
    multiprocessors = driver.active.utils.get_device_properties(device)["multiprocessor_count"]
    return Card(driver.active.get_current_target().arch // 10, multiprocessors)


def _is_watched() -> bool:
    """True if a profiler has hooked Triton's launches, by joining the chain or by replacing it."""
    hook = triton.knobs.runtime.launch_enter_hook
    return bool(getattr(hook, "calls", hook))


def _as_constant(value: object) -> object:
    return tuple(map(_as_constant, value)) if type(value) is tuple else tl.constexpr(value)


class Kernel:
    """Decorates a function of pointers, then integers with a Triton type, then a constexpr plan.

    The plan is a named tuple of all that the kernel is compiled for, with `warps`, `stages` and
    optionally `max_registers`. Triton 3.6 can index a tuple in it, but cannot pass one on whole.

    Left alone, Triton compiles again whenever an integer or an address becomes a multiple of 16 or
    stops being one, and spends longer on finding that out than a small step takes to run.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        *parameters, _ = inspect.signature(function).parameters.values()
        self.integers = tuple(
            each.name for each in parameters if isinstance(each.annotation, tl.dtype)
        )
        self.pointers = tuple(each.name for each in parameters[: -len(self.integers)])
        self.jitted: dict[tuple[str, ...], Any] = {}
        self.compiled: dict[tuple[Any, ...], Any] = {}

    def launch(
        self,
        programs: int,
        tensors: Sequence[Tensor | None],
        integers: Sequence[int],
        plan: Any,
        unaligned: tuple[str, ...] = (),
    ) -> None:
        """Runs on the current device and stream. `unaligned` pointers are never read as vectors."""
        grid = (programs, 1, 1)
        dtypes = tuple([None if tensor is None else tensor.dtype for tensor in tensors])
        if INTERPRETED:
            if torch.bfloat16 in dtypes:
                raise TypeError("dtype: Triton's interpreter gives wrong results in torch.bfloat16")
            self._jit(())[grid](*tensors, *integers, plan)
            return
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        if math.gcd(VECTOR_BYTES, *addresses) < VECTOR_BYTES:
            for name, address in zip(self.pointers, addresses, strict=True):
                if address % VECTOR_BYTES and name not in unaligned:
                    unaligned = self.pointers
        active = driver.active
        device = active.get_current_device()
        # All that Triton would specialise on, so a kernel found here is the one that it would find.
        key = (device, plan, dtypes, unaligned)
        compiled = self.compiled.get(key)
        if compiled is None:
            # Triton 3.6 leaves a constant's fields as plain values, which it cannot pass on.
            constant = type(plan)(*map(_as_constant, plan))
            self.compiled[key] = self._jit(unaligned)[grid](
                *tensors,
                *integers,
                constant,
                num_warps=plan.warps,
                num_stages=plan.stages,
                maxnreg=getattr(plan, "max_registers", None),
            )
            return
        stream = active.get_current_stream(device)
        if _is_watched():
            compiled[grid](*addresses, *integers, plan, stream=stream)
        else:  # As Inductor does. The three Nones are the launch's description and its hooks.
            handles = (stream, compiled.function, compiled.packed_metadata, None, None, None)
            compiled.run(*grid, *handles, *addresses, *integers, plan)

    def _jit(self, unaligned: tuple[str, ...]) -> Any:
        if unaligned not in self.jitted:
            self.jitted[unaligned] = triton.jit(
                self.function,
                do_not_specialize=self.integers,
                do_not_specialize_on_alignment=unaligned,
            )
        return self.jitted[unaligned]


def count_blocks(size: int, block: int) -> int:
    return -(-size // block)


def round_up(size: int, multiple: int) -> int:
    return count_blocks(size, multiple) * multiple
