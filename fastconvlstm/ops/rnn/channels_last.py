"""The packed layout, and torch's convolution on it.

A *planar* tensor is what users have, (steps, batch, channels, *map) with any strides. A *packed*
one is dense and has its channels last, (steps, batch, pixels, channels).
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastconvlstm.ops.rnn.convolution import Margins, pad, same_margins


class Layout:
    """Copies between planar and packed tensors. A frame whose `mask` is False becomes zero."""

    def pack(
        self, planar: Tensor, dtype: torch.dtype, mask: Tensor | None = None, widen: bool = False
    ) -> Tensor:
        """Only for reading, as it may share memory. `widen` allows added channels of zeros."""
        moved = planar.movedim(2, -1)
        if mask is None and moved.dtype == dtype:
            return moved.contiguous().flatten(2, -2)
        packed = moved.new_empty(moved.shape, dtype=dtype).copy_(moved).flatten(2, -2)
        return packed if mask is None else packed.masked_fill_(~mask[:, :, None, None], 0)

    def unpack(self, packed: Tensor, planar: Tensor, mask: Tensor | None = None) -> None:
        """Each frame of `planar` is contiguous. Channels that `pack` added are dropped."""
        frames = planar.flatten(3).copy_(packed.transpose(2, 3))
        if mask is not None:
            frames.masked_fill_(~mask[:, :, None, None], 0)

    def pack_weight(self, weight: Tensor, dtype: torch.dtype, widen: bool = False) -> Tensor:
        """From (out_channels, in_channels, *kernel_size) to (out_channels, taps, in_channels)."""
        return self.pack(weight[None], dtype, widen=widen)[0]


def plain_geometry(
    padding: list[int],
) -> tuple[list[int], list[int], list[int], bool, list[int], int]:
    """`torch.convolution`'s stride, padding, dilation, transposed, output padding and groups."""
    axes = len(padding)
    return [1] * axes, padding, [1] * axes, False, [0] * axes, 1


class PackedConvolution:
    """A convolution that keeps the map's size, between packed tensors with any leading axes."""

    def __init__(
        self, weight: Tensor, kernel_size: Sequence[int], map_size: Sequence[int], padding_mode: str
    ) -> None:
        # Torch has no channels-last format for one axis, so that case gets a second one.
        extra_axis = (1,) if len(map_size) == 1 else ()
        kernel_size, self.map_size = (*extra_axis, *kernel_size), (*extra_axis, *map_size)
        self.weight = _as_maps(weight, kernel_size)
        self.margins = same_margins(kernel_size)
        self.padding_mode = padding_mode
        self.pads_itself = padding_mode == "zeros" and all(size % 2 for size in kernel_size)
        self.geometry = plain_geometry(
            [size // 2 if self.pads_itself else 0 for size in kernel_size]
        )

    def __call__(self, frames: Tensor) -> Tensor:
        sums = torch.convolution(self._padded(frames), self.weight, None, *self.geometry)
        return _as_packed(sums, frames.shape[:-1])

    def gradients(
        self, grad_sums: Tensor, frames: Tensor, of_frames: bool, of_weight: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        """Those of the frames, packed, and of the weight, (out_channels, in_channels, *kernel)."""
        grad_frames, grad_weight, _ = torch.ops.aten.convolution_backward.default(
            _as_maps(grad_sums, self.map_size),
            self._padded(frames),
            self.weight,
            None,
            *self.geometry,
            [of_frames, of_weight, False],
        )
        if of_frames and not self.pads_itself:
            grad_frames = _fold_margins(grad_frames, self.margins, self.padding_mode)
        return (
            _as_packed(grad_frames, frames.shape[:-1]) if of_frames else None,
            grad_weight if of_weight else None,
        )

    def _padded(self, frames: Tensor) -> Tensor:
        maps = _as_maps(frames, self.map_size)
        return maps if self.pads_itself else pad(maps, self.margins, self.padding_mode)


def _as_maps(packed: Tensor, map_size: Sequence[int]) -> Tensor:
    return packed.view(-1, *map_size, packed.shape[-1]).movedim(-1, 1)


def _as_packed(maps: Tensor, leading_shape: Sequence[int]) -> Tensor:
    return maps.movedim(1, -1).contiguous().view(*leading_shape, -1)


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
