# mypy: allow-untyped-defs
"""Tries Triton's tool chain on a trivial kernel."""

import torch
import triton
import triton.language as tl


@triton.jit
def _store_zero(target):
    tl.store(target, 0.0)


def compile_and_load() -> None:
    """Raises whatever stops Triton from using the current device. Nothing is launched."""
    grid = (1, 1, 1)
    _store_zero.warmup(torch.float32, grid=grid)[grid]  # Giving it a grid loads a kernel.
