"""Loads the C++ extension, lends it torch's threads and hands it tensors."""

import ctypes
import importlib
import os
from typing import Any

import numpy as np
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


def as_array(tensor: Tensor | None) -> np.ndarray | None:
    """Views a CPU tensor as an array. Only a misaligned tensor is copied, and so never an output."""
    if tensor is None:
        return None
    # Through DLPack, because `numpy` forbids ever resizing its tensor's storage, which FSDP does.
    exported = torch._C._to_dlpack(tensor.resolve_neg() if tensor.is_neg() else tensor)
    array = torch._C._from_dlpack(exported).numpy()
    return array if array.flags.aligned else array.copy()
