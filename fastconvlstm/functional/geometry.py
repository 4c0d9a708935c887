"""The stride, padding and dilation of a recurrent layer's input convolution."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fastconvlstm.ops.arguments import check_choice, per_axis
from fastconvlstm.ops.rnn.problem import Options

PerAxis = int | tuple[int, ...] | list[int]


class Geometry(NamedTuple):
    stride: tuple[int, ...]
    padding: str | tuple[int, ...]  # "same", or the padding on both sides of each axis.
    dilation: tuple[int, ...]


def resolve_geometry(stride: Any, padding: Any, dilation: Any, map_axes: int) -> Geometry | None:
    """Checks the three options. Gives None for a convolution like the hidden state's."""
    if isinstance(padding, str):
        if padding == "same" and type(stride) is type(dilation) is int and stride == dilation == 1:
            return None
        check_choice("padding", padding, ("same", "valid"))
        padding = (0,) * map_axes if padding == "valid" else padding
    else:
        padding = per_axis("padding", padding, map_axes, least=0)
    return Geometry(
        per_axis("stride", stride, map_axes), padding, per_axis("dilation", dilation, map_axes)
    )


def with_geometry(
    options: Options, geometry: Geometry, map_size: Sequence[int], kernel_size: Sequence[int]
) -> Options:
    """Resolves the padding for an input with this map, and adds the geometry to the options."""
    totals, is_plain = [], True
    for axis, (stride, dilation) in enumerate(zip(geometry.stride, geometry.dilation, strict=True)):
        size, kernel = map_size[axis], int(kernel_size[axis])
        if isinstance(size, Tensor):  # As sizes are in a trace.
            size = int(size)
        if isinstance(geometry.padding, str):
            # As in Keras: just enough for ceil(size / stride) positions, with more at the end.
            total = max((kernel - 1) * dilation - (size - 1) % stride, 0)
        else:
            total = 2 * geometry.padding[axis]
        totals.append(total)
        is_plain = is_plain and stride == dilation == 1 and total == kernel - 1
    if is_plain:
        return options
    return options._replace(
        stride=geometry.stride,
        dilation=geometry.dilation,
        padding_before=tuple(total // 2 for total in totals),
        padding_after=tuple(total - total // 2 for total in totals),
    )
