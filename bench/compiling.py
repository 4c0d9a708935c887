"""`torch.compile` for the peers."""

from collections.abc import Callable
from typing import Any

import torch
import torch._inductor.config


def compile_once(function: Callable[..., Any], *, freeze: bool = False) -> Callable[..., Any]:
    """Compiles for fixed shapes, into C++ that serves every thread count from torch's cache.

    Freezing lets the compiler pack the weights ahead of time, as the other runtimes do.
    """
    compiled = torch.compile(function, fullgraph=True, dynamic=False)
    is_first_call = True

    def call(*arguments: Any) -> Any:
        nonlocal is_first_call
        if not is_first_call:
            return compiled(*arguments)
        is_first_call = False
        with torch._inductor.config.patch({"freezing": freeze, "cpp.dynamic_threads": True}):
            return compiled(*arguments)

    return call
