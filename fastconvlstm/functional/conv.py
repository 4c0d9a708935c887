"""Convolutions with the arguments of torch's, on the kernels wherever those are faster."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from fastconvlstm.ops.arguments import check_choice, check_tensor
from fastconvlstm.ops.conv.choice import Geometry, resolve_margins, try_kernels
from fastconvlstm.ops.conv.reference import PADDING_MODES, pad

PerAxis = int | Sequence[int]


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: str | PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    padding_mode: str = "zeros",
) -> Tensor:
    """A drop-in for ``torch.nn.functional.conv1d`` that is faster in float32 on a CPU.

    `input` is ([B,] Cin, L), and `weight` is (Cout, Cin / groups, k).
    The other arguments are those of :func:`conv2d`.

    Example:
        >>> conv1d(torch.randn(2, 4, 16), torch.randn(8, 4, 3), padding=1).shape
        torch.Size([2, 8, 16])
    """
    return _convolve(1, input, weight, bias, (stride, padding, dilation, padding_mode), groups)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: str | PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    padding_mode: str = "zeros",
) -> Tensor:
    """A drop-in for ``torch.nn.functional.conv2d`` that is faster in float32 on a CPU.

    Args:
        input: (B, Cin, H, W) or (Cin, H, W), contiguous or channels-last.
        weight: (Cout, Cin / groups, kh, kw).
        bias: (Cout,).
        stride: An int, or one for each axis.
        padding: Likewise, or ``"same"`` or ``"valid"``.
        dilation: An int, or one for each axis.
        groups: With more than one, torch computes the convolution.
        padding_mode: ``"zeros"``, ``"reflect"``, ``"replicate"`` or ``"circular"``.

    Example:
        >>> conv2d(torch.randn(2, 4, 16, 16), torch.randn(8, 4, 3, 3), padding=1).shape
        torch.Size([2, 8, 16, 16])
    """
    return _convolve(2, input, weight, bias, (stride, padding, dilation, padding_mode), groups)


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: str | PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    padding_mode: str = "zeros",
) -> Tensor:
    """A drop-in for ``torch.nn.functional.conv3d`` that is faster in float32 on a CPU.

    `input` is ([B,] Cin, D, H, W), and `weight` is (Cout, Cin / groups, kd, kh, kw).
    The other arguments are those of :func:`conv2d`.

    Example:
        >>> conv3d(torch.randn(2, 4, 4, 16, 16), torch.randn(8, 4, 3, 3, 3), padding=1).shape
        torch.Size([2, 8, 4, 16, 16])
    """
    return _convolve(3, input, weight, bias, (stride, padding, dilation, padding_mode), groups)


def _convolve(
    axes: int, input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, groups: int
) -> Tensor:
    if list in map(type, geometry):  # Choices are remembered by a hash, which lists lack.
        geometry = tuple(tuple(each) if type(each) is list else each for each in geometry)  # type: ignore[assignment]
    output = try_kernels(input, weight, bias, geometry, groups, axes)
    if not isinstance(output, str):
        return output
    stride, padding, dilation, padding_mode = geometry
    if padding_mode != "zeros":
        check_choice("padding_mode", padding_mode, PADDING_MODES)
        check_tensor("weight", weight)
        input, padding = pad(input, resolve_margins(weight.shape[2:], geometry), padding_mode), 0
    convolution = (F.conv1d, F.conv2d, F.conv3d)[axes - 1]
    return convolution(input, weight, bias, stride, padding, dilation, groups)
