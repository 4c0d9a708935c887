"""Torch's convolution, over one to three axes and with any padding."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

Margins = Sequence[tuple[int, int]]  # Padding before and after, for each spatial axis.


def same_margins(kernel_size: Sequence[int]) -> Margins:
    return [((size - 1) // 2, size // 2) for size in map(int, kernel_size)]


def pad(frames: Tensor, margins: Margins, padding_mode: str) -> Tensor:
    last_axis_first = [size for margin in reversed(margins) for size in margin]
    return F.pad(frames, last_axis_first, "constant" if padding_mode == "zeros" else padding_mode)


def convolve(
    frames: Tensor,
    weight: Tensor,
    margins: Margins,
    padding_mode: str,
    stride: tuple[int, ...] | int = 1,
    dilation: tuple[int, ...] | int = 1,
) -> Tensor:
    convolution = (F.conv1d, F.conv2d, F.conv3d)[len(margins) - 1]
    if padding_mode == "zeros" and all(before == after for before, after in margins):
        return convolution(frames, weight, None, stride, [size for size, _ in margins], dilation)
    return convolution(pad(frames, margins, padding_mode), weight, None, stride, 0, dilation)
