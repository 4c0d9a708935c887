"""One ConvLSTM step, for models that feed each prediction back."""

from typing import Any

import torch
from torch import Tensor

from fastconvlstm.functional.convlstm import conv_lstm_cell
from fastconvlstm.functional.geometry import PerAxis
from fastconvlstm.nn.convlstm_base import ConvLSTMBase
from fastconvlstm.ops.rnn.problem import State


class ConvLSTMCell(ConvLSTMBase):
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

    weight_ih: Tensor | None
    weight_hh: Tensor
    bias: Tensor | None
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
        super().__init__(
            in_channels,
            hidden_channels,
            kernel_size,
            (stride, padding, dilation),
            padding_mode,
            peephole,
            (activation, gate_activation),
        )
        self._add_weights("", self.in_channels, bias, device, dtype)
        self.reset_parameters()

    def forward(self, input: Tensor | None, hx: State | None = None) -> State:
        """Gives the next (h, c).

        Args:
            input: (B, Cin, H, W), or (Cin, H, W) if unbatched. None steps with no input.
            hx: (h, c), each (B, C, H, W), or (C, H, W) if unbatched. None is zero.
        """
        self._check_takes(input)
        weight_ih, weight_hh, bias, peephole = self._weights("")
        return conv_lstm_cell(
            input,
            weight_ih,
            weight_hh,
            bias,
            hx,
            peephole=peephole,
            stride=self.stride,
            padding=self.padding,
            dilation=self.dilation,
            padding_mode=self.padding_mode,
            activation=self.activation,
            gate_activation=self.gate_activation,
        )

    def extra_repr(self) -> str:
        return self._describe(ConvLSTMCell.__init__, self.bias is not None)


class ConvLSTMCell1d(ConvLSTMCell):
    """:class:`ConvLSTMCell` over 1-D maps, (B, Cin, L)."""

    map_axes = 1


class ConvLSTMCell3d(ConvLSTMCell):
    """:class:`ConvLSTMCell` over 3-D maps, (B, Cin, D, H, W)."""

    map_axes = 3
