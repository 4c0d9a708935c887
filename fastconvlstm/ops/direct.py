"""When a kernel may be called directly, around torch's dispatcher.

The dispatcher costs more than a small call's kernels do. But it also serves modes, subclasses and
tensors whose memory does not hold their values, so any of those sends a call through it.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Parameter

from fastconvlstm.ops.torch_internals import count_dispatch_modes, has_watching_function_mode

_BEYOND_ANY_OFFSET = 1 << 40  # Bytes. Nearly all real addresses are higher, which saves a test.


def may_skip_dispatcher(tensors: Iterable[Any]) -> bool:
    """True if nothing is watching, and each entry is None or a tensor that a kernel can read.

    Wrappers (batched, functional, sparse) have no address. A ZeroTensor, a meta tensor and a
    tensor whose storage was freed have only their offset from a null address. The conjugate bit
    needs no test, since only complex tensors have it and every op refuses those.
    """
    if is_compiling() or count_dispatch_modes() or has_watching_function_mode():
        return False
    try:
        for tensor in tensors:
            if tensor is None:
                continue
            kind = type(tensor)
            if (kind is not Tensor and kind is not Parameter) or tensor.is_neg():
                return False
            if tensor.data_ptr() < _BEYOND_ANY_OFFSET and _lacks_memory(tensor):
                return False
    except RuntimeError:
        return False
    return True


def _lacks_memory(tensor: Tensor) -> bool:
    return tensor.numel() > 0 and tensor.data_ptr() <= tensor.storage_offset() * tensor.itemsize


def needs_gradients(tensors: Iterable[Any]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                # Inference mode overrules `enable_grad`. The compiler cannot trace that test.
                return is_compiling() or not torch.is_inference_mode_enabled()
    return False
