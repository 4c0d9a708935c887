"""One ConvGRU step, for models that feed each prediction back."""

from typing import Any

import torch
from torch import Tensor

from fastconvlstm.functional.geometry import PerAxis
from fastconvlstm.nn.recurrent import GRUKind
from fastconvlstm.nn.recurrent_step import RecurrentStep


class ConvGRUCell(GRUKind, RecurrentStep):
    """One step of :class:`ConvGRU`, whose options it shares: `nn.GRUCell` over 2-D maps.

    The parameters are `weight_ih` (3C, Cin, kh, kw), `weight_hh` (3C, C, kh, kw), `bias` (3C) and
    `bias_hn` (C), the last only with `reset_after`.

    Example:
        >>> cell, h = ConvGRUCell(3, 16), None
        >>> for frame in torch.randn(10, 2, 3, 32, 32):
        ...     h = cell(frame, h)
        >>> h.shape
        torch.Size([2, 16, 32, 32])
    """

    bias_hn: Tensor | None

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        kernel_size: PerAxis = 3,
        *,
        reset_after: bool = False,
        bias: bool = True,
        stride: PerAxis = 1,
        padding: str | PerAxis = "same",
        dilation: PerAxis = 1,
        padding_mode: str = "zeros",
        activation: str = "tanh",
        gate_activation: str = "sigmoid",
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(locals())


class ConvGRUCell1d(ConvGRUCell):
    """:class:`ConvGRUCell` over 1-D maps, (B, Cin, L).

    Example:
        >>> ConvGRUCell1d(3, 16)(torch.randn(2, 3, 32)).shape
        torch.Size([2, 16, 32])
    """

    map_axes = 1


class ConvGRUCell3d(ConvGRUCell):
    """:class:`ConvGRUCell` over 3-D maps, (B, Cin, D, H, W).

    Example:
        >>> ConvGRUCell3d(3, 16)(torch.randn(2, 3, 4, 8, 8)).shape
        torch.Size([2, 16, 4, 8, 8])
    """

    map_axes = 3
