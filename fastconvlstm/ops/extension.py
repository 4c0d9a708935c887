"""Loads the C++ extension, and lends it torch's threads and a way to read its tensors.

`native` is None if the package was installed without a compiler.
"""

import ctypes
import importlib
import importlib.util
import os
from typing import Any

import torch
from torch import Tensor

_NAME = "fastconvlstm._native"


def _dense_copy(tensor: Tensor, dtype_name: str) -> Tensor:
    return tensor.new_empty(tensor.shape, dtype=getattr(torch, dtype_name)).copy_(tensor.detach())


def _load() -> Any:
    try:
        module = importlib.import_module(_NAME)
    except ImportError as error:
        raise ImportError(
            f"fastconvlstm's C++ extension was built, but could not be loaded ({error}). "
            "Reinstall the package with this Python on this machine."
        ) from error
    module.set_framework(Tensor, Tensor.is_neg, _dense_copy)
    # Outside Windows, a look-up in torch's extension also searches the libraries that it links to.
    library = ctypes.CDLL("torch_cpu.dll" if os.name == "nt" else torch._C.__file__)
    module.set_parallel_for(ctypes.cast(library.torch_parallel_for, ctypes.c_void_p).value)
    if instruction_set := os.environ.get("FASTCONVLSTM_ISA"):
        module.set_target(instruction_set)
    return module


native: Any = _load() if importlib.util.find_spec(_NAME) else None
