"""Torch's convolution modules, on the kernels wherever those are faster."""

import types
from typing import Any

import torch
from torch import Tensor, nn

from fastconvlstm.ops.conv.choice import LASTING_REASONS, call_kind, resolve_margins, try_kernels
from fastconvlstm.ops.torch_internals import explicit_margins

_MOST_REMEMBERED = 32


def pads_as_stated(module: Any) -> bool:
    """Whether torch would pad by `module.padding`."""
    if module.padding_mode == "zeros":
        return True
    if isinstance(module.padding, tuple):  # The usual case, which need not be checked again.
        return explicit_margins(module) == [(size, size) for size in module.padding]
    geometry = module.stride, module.padding, module.dilation, module.padding_mode
    return explicit_margins(module) == resolve_margins(module.kernel_size, geometry)


class _OnKernels:
    """Replaces the methods through which torch's modules, and their subclasses, convolve."""

    # Kinds of calls, as `call_kind` gives them. TorchScript would refuse an annotation.
    _left_to_torch = frozenset[object]()

    def forward(self: Any, input: Tensor) -> Tensor:
        # A module's attributes are slow. Avoiding them repays what choosing a route costs.
        if not torch.jit.is_scripting():
            found = self._parameters
            if type(self) in _OURS and "weight" in found and "bias" in found:
                return self._conv_forward(input, found["weight"], found["bias"])
        return self._conv_forward(input, self.weight, self.bias)

    def _conv_forward(self: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not torch.jit.is_scripting():  # TorchScript skips this branch, and cannot call super().
            kind = call_kind(input, weight)
            if (kind is None or kind not in self._left_to_torch) and pads_as_stated(self):
                geometry = self.stride, self.padding, self.dilation, self.padding_mode
                output = try_kernels(input, weight, bias, geometry, self.groups, self._AXES)
                if not isinstance(output, str):
                    return output
                if kind is not None and output in LASTING_REASONS:
                    # Torch goes first: after a wrong call, the user may cast or move the weights.
                    output = self._torch_conv_forward(input, weight, bias)
                    _remember(self, kind)
                    return output
        return self._torch_conv_forward(input, weight, bias)

    def __getstate__(self: Any) -> dict[str, Any]:
        module: Any = super()
        state = dict(module.__getstate__())
        state.pop("_left_to_torch", None)  # Another CPU may choose otherwise.
        return state


def _remember(module: _OnKernels, kind: object) -> None:
    earlier = module._left_to_torch if len(module._left_to_torch) < _MOST_REMEMBERED else ()
    vars(module)["_left_to_torch"] = frozenset((*earlier, kind))


def _renamed(method: Any) -> Any:
    """A copy under the name that it gets here, since TorchScript tells methods apart by name."""
    copy = types.FunctionType(method.__code__, method.__globals__, "_torch_conv_forward")
    copy.__annotations__ = method.__annotations__
    return copy


class Conv1d(_OnKernels, nn.Conv1d):
    """``torch.nn.Conv1d``, with all its arguments and parameters, and faster in float32 on a CPU.

    It takes (B, in_channels, L) or (in_channels, L).

    Example:
        >>> Conv1d(4, 8, 3, padding=1)(torch.randn(2, 4, 16)).shape
        torch.Size([2, 8, 16])
    """

    _AXES = 1
    _torch_conv_forward = _renamed(nn.Conv1d._conv_forward)


class Conv2d(_OnKernels, nn.Conv2d):
    """``torch.nn.Conv2d``, with all its arguments and parameters, and faster in float32 on a CPU.

    It takes (B, in_channels, H, W) or (in_channels, H, W).

    Example:
        >>> Conv2d(4, 8, 3, padding=1)(torch.randn(2, 4, 16, 16)).shape
        torch.Size([2, 8, 16, 16])
    """

    _AXES = 2
    _torch_conv_forward = _renamed(nn.Conv2d._conv_forward)


class Conv3d(_OnKernels, nn.Conv3d):
    """``torch.nn.Conv3d``, with all its arguments and parameters, and faster in float32 on a CPU.

    It takes (B, in_channels, D, H, W) or (in_channels, D, H, W).

    Example:
        >>> Conv3d(4, 8, 3, padding=1)(torch.randn(2, 4, 4, 16, 16)).shape
        torch.Size([2, 8, 4, 16, 16])
    """

    _AXES = 3
    _torch_conv_forward = _renamed(nn.Conv3d._conv_forward)


_OURS = (Conv2d, Conv1d, Conv3d)
