"""Stacked ConvGRU layers over whole sequences."""

from typing import Any

import torch

from fastconvlstm.functional.geometry import PerAxis
from fastconvlstm.nn.recurrent import GRUKind
from fastconvlstm.nn.recurrent_stack import RecurrentStack


class ConvGRU(GRUKind, RecurrentStack):
    """A convolutional GRU: `nn.GRU` over 2-D maps, with convolutions for its products.

    Layer k has `weight_ih_l{k}` (3C, Cin, kh, kw), `weight_hh_l{k}` (3C, C, kh, kw) and
    `bias_l{k}` (3C), for the gates r, z, n, and h' = (1 - z) n + z h. The second direction's names
    end in `_reverse`. The options that are not described here are those of :class:`ConvLSTM`.

    Args:
        reset_after: False resets h before the candidate's convolution, as most ConvGRUs do:
            n = activation(W_in * x + W_hn * (r h) + b_n). True resets after it, as `nn.GRU` does:
            n = activation(W_in * x + b_n + r (W_hn * h + b_hn)), with b_hn in `bias_hn_l{k}` (C).
        activation: Of the candidate n.
        gate_activation: Of the gates r and z.

    Example:
        >>> layer = ConvGRU(3, 16, kernel_size=3, num_layers=2)
        >>> output, h_n = layer(torch.randn(10, 4, 3, 32, 32))
        >>> output.shape, h_n.shape
        (torch.Size([10, 4, 16, 32, 32]), torch.Size([2, 4, 16, 32, 32]))
    """

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        kernel_size: PerAxis = 3,
        num_layers: int = 1,
        *,
        reset_after: bool = False,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        stride: PerAxis = 1,
        padding: str | PerAxis = "same",
        dilation: PerAxis = 1,
        padding_mode: str = "zeros",
        activation: str = "tanh",
        gate_activation: str = "sigmoid",
        return_sequences: bool = True,
        recompute: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(locals())


class ConvGRU1d(ConvGRU):
    """:class:`ConvGRU` over 1-D maps, (T, B, Cin, L).

    Example:
        >>> ConvGRU1d(3, 16)(torch.randn(10, 2, 3, 32))[0].shape
        torch.Size([10, 2, 16, 32])
    """

    map_axes = 1


class ConvGRU3d(ConvGRU):
    """:class:`ConvGRU` over 3-D maps, (T, B, Cin, D, H, W).

    Example:
        >>> ConvGRU3d(3, 16)(torch.randn(10, 2, 3, 4, 8, 8))[0].shape
        torch.Size([10, 2, 16, 4, 8, 8])
    """

    map_axes = 3
