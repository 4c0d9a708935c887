"""Torch's convolution, over one to three axes and with any padding."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

PADDING_MODES = ("zeros", "reflect", "replicate", "circular")

Margins = Sequence[tuple[int, int]]  # Padding before and after, for each spatial axis.


def same_margins(kernel_size: Sequence[int], dilation: Sequence[int] = (1, 1, 1)) -> Margins:
    """The padding that keeps a map's size. An odd total has more at the end, as in torch."""
    totals = [(int(size) - 1) * step for size, step in zip(kernel_size, dilation, strict=False)]
    return [(total // 2, total - total // 2) for total in totals]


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
    bias: Tensor | None = None,
    groups: int = 1,
) -> Tensor:
    convolution = (F.conv1d, F.conv2d, F.conv3d)[len(margins) - 1]
    padding = [before for before, _ in margins]
    if padding_mode != "zeros" or any(before != after for before, after in margins):
        frames, padding = pad(frames, margins, padding_mode), [0] * len(margins)
    # On a CPU, torch 2.14 corrupts the heap in the backward pass of such a channels-last call.
    if not isinstance(stride, int) and stride[0] != stride[-1] and max(weight.shape[2:]) == 1:
        frames, weight = frames.contiguous(), weight.contiguous()
    return convolution(frames, weight, bias, stride, padding, dilation, groups)
