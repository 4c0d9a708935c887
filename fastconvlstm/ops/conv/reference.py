"""Torch's convolution, over one to three axes and with any padding."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

PADDING_MODES = ("zeros", "reflect", "replicate", "circular")
FEW_CHANNELS = 16  # The floats in an AVX-512 vector.

Margins = Sequence[tuple[int, int]]  # Padding before and after, for each spatial axis.


def same_margins(kernel_size: Sequence[int], dilation: Sequence[int] = (1, 1, 1)) -> Margins:
    """The padding that keeps a map's size. An odd total has more at the end, as in torch."""
    totals = [(int(size) - 1) * step for size, step in zip(kernel_size, dilation, strict=False)]
    return [(total // 2, total - total // 2) for total in totals]


def pad(frames: Tensor, margins: Margins, padding_mode: str) -> Tensor:
    last_axis_first = [size for margin in reversed(margins) for size in margin]
    return F.pad(frames, last_axis_first, "constant" if padding_mode == "zeros" else padding_mode)


def crashes_torch(frames: Any, weight: Any, stride: Any) -> bool:
    """Whether torch may write out of bounds as it finds this weight's gradient.

    oneDNN does so for a strided 1x1 kernel on channels-last input with fewer channels than a vector
    holds: https://github.com/uxlfoundation/oneDNN/issues/6035.
    """
    if stride in (1, (1, 1)) or torch.jit.is_tracing():
        return False
    if not (isinstance(frames, Tensor) and isinstance(weight, Tensor)):
        return False
    is_narrow = weight.shape[2:] == (1, 1) and weight.shape[1] < FEW_CHANNELS
    return is_narrow and frames.is_cpu and frames.layout == torch.strided


def convolve(
    frames: Tensor,
    weight: Tensor,
    margins: Margins,
    padding_mode: str,
    stride: tuple[int, ...] | int = 1,
    dilation: tuple[int, ...] | int = 1,
    bias: Tensor | None = None,
    groups: int = 1,
) -> Tensor:
    convolution = (F.conv1d, F.conv2d, F.conv3d)[len(margins) - 1]
    padding = [before for before, _ in margins]
    if padding_mode != "zeros" or any(before != after for before, after in margins):
        frames, padding = pad(frames, margins, padding_mode), [0] * len(margins)
    if not isinstance(stride, int) and not any(padding) and crashes_torch(frames, weight, stride):
        frames, stride = frames[..., :: stride[0], :: stride[1]], 1
    return convolution(frames, weight, bias, stride, padding, dilation, groups)
