"""Loads the C++ extension, and lends it torch's threads and a way to read its tensors."""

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


def _dense_copy(tensor: Tensor, dtype_name: str) -> Tensor:
    return tensor.new_empty(tensor.shape, dtype=getattr(torch, dtype_name)).copy_(tensor.detach())


native.set_framework(Tensor, Tensor.is_neg, _dense_copy)

# A look-up in torch's own extension also searches the libraries that it is linked to.
_parallel_for = ctypes.CDLL(torch._C.__file__).torch_parallel_for
native.set_parallel_for(ctypes.cast(_parallel_for, ctypes.c_void_p).value)

if _instruction_set := os.environ.get("FASTCONVLSTM_ISA"):
    native.set_target(_instruction_set)
