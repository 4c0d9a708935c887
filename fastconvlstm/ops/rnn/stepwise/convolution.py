"""Torch's convolution and its gradients, between NHWC tensors with any leading axes."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from fastconvlstm.ops.conv.reference import Margins, pad, same_margins

Sizes = tuple[int, ...]


class Convolution:
    """The geometry of a convolution. Its weights are packed: (out_channels, taps, in_channels)."""

    def __init__(
        self,
        kernel_size: Sizes,
        padding_mode: str,
        in_size: Sizes,
        out_size: Sizes,
        margins: Margins,
        stride: Sizes,
        dilation: Sizes,
    ) -> None:
        # Torch has no channels-last format for one axis, so that case gets a second one.
        extra = (1,) * (len(kernel_size) == 1)
        self.kernel_size, self.in_size = extra + kernel_size, extra + in_size
        self.out_size, self.padding_mode = extra + out_size, padding_mode
        self.margins = [(0, 0)] * len(extra) + list(margins)
        self.pads_itself = padding_mode == "zeros" and all(a == b for a, b in self.margins)
        padding = [before if self.pads_itself else 0 for before, _ in self.margins]
        self.padded_size = self.in_size
        if not self.pads_itself:
            self.padded_size = tuple(map(sum, self.margins, self.in_size))
        # The last three are `transposed`, `output_padding` and `groups`.
        self.arguments = (extra + stride, padding, extra + dilation, False, [0] * len(padding), 1)

    def __call__(self, frames: Tensor, weight: Tensor) -> Tensor:
        filters = _as_maps(weight, self.kernel_size)
        sums = torch.convolution(self._padded(frames), filters, None, *self.arguments)
        return _as_nhwc(sums, frames.shape[:-2])

    def input_gradient(self, grad_sums: Tensor, weight: Tensor) -> Tensor:
        return self.gradients(grad_sums, weight, None)[0]

    def weight_gradient(self, grad_sums: Tensor, frames: Tensor) -> Tensor:
        return self.gradients(grad_sums, None, frames)[1]

    def gradients(
        self, grad_sums: Tensor, weight: Tensor | None, frames: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """That of the frames if `weight` is given, and that of the weight if `frames` is."""
        grad_maps = _as_maps(grad_sums, self.out_size)

        def unread(count: int, size: Sizes, other: Tensor | None) -> Tensor:
            assert other is not None
            return other.new_empty((count, *size, other.shape[-1])).movedim(-1, 1)

        count, out_channels = grad_maps.shape[:2]
        grad_frames, grad_weight, _ = torch.ops.aten.convolution_backward.default(
            grad_maps,
            unread(count, self.padded_size, weight) if frames is None else self._padded(frames),
            unread(out_channels, self.kernel_size, frames)
            if weight is None
            else _as_maps(weight, self.kernel_size),
            None,
            *self.arguments,
            [weight is not None, frames is not None, False],
        )
        if weight is not None:
            if not self.pads_itself:
                grad_frames = _fold_margins(grad_frames, self.margins, self.padding_mode)
            grad_frames = _as_nhwc(grad_frames, grad_sums.shape[:-2])
        if frames is not None:
            grad_weight = _as_nhwc(grad_weight, (out_channels,))
        return grad_frames, grad_weight

    def _padded(self, frames: Tensor) -> Tensor:
        maps = _as_maps(frames, self.in_size)
        return maps if self.pads_itself else pad(maps, self.margins, self.padding_mode)


@functools.lru_cache(maxsize=256)
def same_convolution(kernel_size: Sizes, padding_mode: str, map_size: Sizes) -> Convolution:
    """One that keeps the map's size."""
    ones, margins = (1,) * len(kernel_size), same_margins(kernel_size)
    return Convolution(kernel_size, padding_mode, map_size, map_size, margins, ones, ones)


def _as_maps(nhwc: Tensor, map_size: Sizes) -> Tensor:
    return nhwc.view(-1, *map_size, nhwc.shape[-1]).movedim(-1, 1)


def _as_nhwc(maps: Tensor, leading_shape: Sequence[int]) -> Tensor:
    return maps.movedim(1, -1).contiguous().view(*leading_shape, -1, maps.shape[1])


def _fold_margins(padded: Tensor, margins: Margins, padding_mode: str) -> Tensor:
    """The gradient of `pad`, in place. Torch's own is not deterministic on a GPU."""
    for axis, (before, after) in enumerate(margins, 2):
        size = padded.shape[axis] - before - after
        head, inner, tail = padded.split([before, size, after], axis)
        for margin, is_head in ((head, True), (tail, False)):
            width = margin.shape[axis]
            if width == 0:
                continue
            if padding_mode == "circular":
                inner.narrow(axis, size - width if is_head else 0, width).add_(margin)
            elif padding_mode == "reflect":
                start = 1 if is_head else size - 1 - width
                inner.narrow(axis, start, width).add_(margin.flip(axis))
            elif padding_mode == "replicate":
                inner.select(axis, 0 if is_head else -1).add_(margin.sum(axis))
        padded = inner
    return padded
