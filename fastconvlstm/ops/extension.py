"""Loads the C++ extension, lends it torch's threads and hands it tensors."""

import ctypes
import importlib
import os
from typing import Any

import torch
from torch import Tensor

try:
    native: Any = importlib.import_module("fastconvlstm._native")
except ImportError as error:
    raise ImportError(
        f"fastconvlstm's C++ extension could not be loaded ({error}). Build it with "
        "`pip install .`, or with `pip install -e .` to import from the source folder."
    ) from error

# A look-up in torch's own extension also searches the libraries that it is linked to.
_parallel_for = ctypes.CDLL(torch._C.__file__).torch_parallel_for
native.set_parallel_for(ctypes.cast(_parallel_for, ctypes.c_void_p).value)

if _instruction_set := os.environ.get("FASTCONVLSTM_ISA"):
    native.set_target(_instruction_set)


def as_array(tensor: Tensor | None, kept_axes: int = -1) -> Any:
    """Views a CPU tensor as an array, with any axes after the first `kept_axes` merged.

    It is copied only if it is misaligned or cannot be merged, and so never if it is an output.
    """
    if tensor is None:
        return None
    # Not `numpy`, which is slower and forbids ever resizing its tensor's storage, as FSDP does.
    exported = torch._C._to_dlpack(tensor.resolve_neg() if tensor.is_neg() else tensor)
    return native.as_array(exported, kept_axes)
