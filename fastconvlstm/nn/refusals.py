"""Says why a tool cannot handle a recurrent module, before it fails with no explanation."""

from typing import NoReturn

import torch
from torch import Tensor, nn


def refuse_scripting(module: nn.Module) -> NoReturn:
    raise RuntimeError(
        f"torch.jit.script cannot compile a {type(module).__name__}: use torch.export.export, "
        "or torch.jit.trace for a fixed number of steps"
    )


def is_expanded(weight: Tensor) -> bool:
    """True while torch, or Opacus's mode "ew", collects this weight's per-sample gradients."""
    return type(weight).__name__ == "ExpandedWeight"


def refuse_opacus(module: nn.Module, weight: Tensor) -> None:
    """Its hooks need a module that returns one tensor, and expanded weights a plain convolution."""
    if torch.compiler.is_compiling():
        return
    owners = (str(getattr(hook, "__module__", "")) for hook in module._forward_hooks.values())
    is_hooked = any(owner.startswith("opacus.") for owner in owners)
    if (is_hooked and module.training and torch.is_grad_enabled()) or is_expanded(weight):
        raise NotImplementedError(
            f"Opacus cannot find the per-sample gradients of a {type(module).__name__} by hooks or "
            'expanded weights: pass grad_sample_mode="no_op" and find them with torch.func.vmap, '
            "or use compat.ConvLSTM"
        )
