"""Says why a tool cannot handle a recurrent module, before it fails with no explanation."""

from typing import NoReturn

import torch
from torch import nn


def refuse_scripting(module: nn.Module) -> NoReturn:
    raise RuntimeError(
        f"torch.jit.script cannot compile a {type(module).__name__}: use torch.export.export, "
        "or torch.jit.trace for a fixed number of steps"
    )


def has_expanded_weights(module: nn.Module) -> bool:
    """True while torch, or Opacus's mode "ew", collects per-sample gradients in `module`."""
    return any(type(each).__name__ == "ExpandedWeight" for each in module._parameters.values())


def refuse_opacus(module: nn.Module) -> None:
    """Its hooks need a module that returns one tensor, and expanded weights a plain convolution."""
    if torch.compiler.is_compiling():
        return
    hooks = module._forward_hooks.values()
    is_hooked = hooks and any(
        str(getattr(hook, "__module__", "")).startswith("opacus") for hook in hooks
    )
    if (is_hooked and module.training and torch.is_grad_enabled()) or has_expanded_weights(module):
        raise NotImplementedError(
            f"Opacus cannot find the per-sample gradients of a {type(module).__name__} by hooks or "
            'expanded weights: pass grad_sample_mode="no_op" and find them with torch.func.vmap, '
            "or use compat.ConvLSTM"
        )
