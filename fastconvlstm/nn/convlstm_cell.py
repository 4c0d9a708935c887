"""One ConvLSTM step, for models that feed each prediction back."""

from typing import Any

import torch
from torch import Tensor

from fastconvlstm.functional.geometry import PerAxis
from fastconvlstm.nn.recurrent import LSTMKind
from fastconvlstm.nn.recurrent_step import RecurrentStep


class ConvLSTMCell(LSTMKind, RecurrentStep):
    """One step of :class:`ConvLSTM`, whose options it shares: `nn.LSTMCell` over 2-D maps.

    The parameters are `weight_ih` (4C, Cin, kh, kw), `weight_hh` (4C, C, kh, kw), `bias` (4C) and
    `weight_peephole`.

    Example:
        >>> cell, state = ConvLSTMCell(3, 16), None
        >>> for frame in torch.randn(10, 2, 3, 32, 32):
        ...     state = cell(frame, state)
        >>> state[0].shape
        torch.Size([2, 16, 32, 32])
    """

    weight_peephole: Tensor | None

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        kernel_size: PerAxis = 3,
        *,
        bias: bool = True,
        stride: PerAxis = 1,
        padding: str | PerAxis = "same",
        dilation: PerAxis = 1,
        padding_mode: str = "zeros",
        peephole: bool | PerAxis = False,
        activation: str = "tanh",
        gate_activation: str = "sigmoid",
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(locals())


class ConvLSTMCell1d(ConvLSTMCell):
    """:class:`ConvLSTMCell` over 1-D maps, (B, Cin, L).

    Example:
        >>> ConvLSTMCell1d(3, 16)(torch.randn(2, 3, 32))[0].shape
        torch.Size([2, 16, 32])
    """

    map_axes = 1


class ConvLSTMCell3d(ConvLSTMCell):
    """:class:`ConvLSTMCell` over 3-D maps, (B, Cin, D, H, W).

    Example:
        >>> ConvLSTMCell3d(3, 16)(torch.randn(2, 3, 4, 8, 8))[0].shape
        torch.Size([2, 16, 4, 8, 8])
    """

    map_axes = 3
