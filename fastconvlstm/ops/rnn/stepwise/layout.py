"""Copies between users' tensors and the NHWC layout that the gate kernels work in.

Users' *maps* are (steps, batch, channels, *map), with any strides. An *NHWC* tensor is
(steps, batch, pixels, channels) and dense, except that its channels may be a slice of more.
"""

import math
from collections.abc import Hashable

import torch
from torch import Tensor


class Layout:
    """Torch's copies. A frame whose `mask` is False becomes zero in either direction."""

    key: Hashable = "torch"  # Layouts with equal keys pack weights alike.

    def widen(self, channels: int) -> int:
        """The channels that a convolution's input should have. The added ones are zero."""
        return channels

    def view_as_nhwc(self, maps: Tensor, dtype: torch.dtype) -> Tensor | None:
        """None unless the maps need no copy."""
        if maps.dtype != dtype or (maps.stride(2) != 1 and maps.shape[2] > 1):
            return None
        moved = maps.movedim(2, -1)
        return moved.flatten(2, -2) if moved.is_contiguous() else None

    def to_nhwc(
        self, maps: Tensor, dtype: torch.dtype, mask: Tensor | None = None, widen: bool = False
    ) -> Tensor:
        """Only for reading, as it may share memory with `maps`."""
        steps, batch, channels, *map_size = maps.shape
        width = self.widen(channels) if widen else channels
        nhwc = self.view_as_nhwc(maps, dtype) if mask is None and width == channels else None
        if nhwc is None:
            nhwc = maps.new_empty((steps, batch, math.prod(map_size), width), dtype=dtype)
            self.copy_to_nhwc(maps, nhwc, mask)
        return nhwc

    def copy_to_nhwc(self, maps: Tensor, nhwc: Tensor, mask: Tensor | None = None) -> None:
        nhwc.unflatten(2, maps.shape[3:]).copy_(maps.movedim(2, -1))
        if mask is not None:
            nhwc.masked_fill_(~mask[:, :, None, None], 0)

    def copy_from_nhwc(self, nhwc: Tensor, maps: Tensor, mask: Tensor | None = None) -> None:
        """Each frame of `maps` is contiguous or channels-last. Added channels are dropped."""
        frames = maps.flatten(3).copy_(nhwc.transpose(2, 3))
        if mask is not None:
            frames.masked_fill_(~mask[:, :, None, None], 0)

    def pack_weight(self, weight: Tensor, dtype: torch.dtype, widen: bool = False) -> Tensor:
        """From (out_channels, in_channels, *kernel_size) to (out_channels, taps, in_channels)."""
        return self.to_nhwc(weight[None], dtype, widen=widen)[0]
