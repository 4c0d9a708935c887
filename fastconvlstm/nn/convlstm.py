"""Stacked ConvLSTM layers over whole sequences."""

from typing import Any

import torch

from fastconvlstm.functional.geometry import PerAxis
from fastconvlstm.nn.recurrent import LSTMKind
from fastconvlstm.nn.recurrent_stack import RecurrentStack


class ConvLSTM(LSTMKind, RecurrentStack):
    """A convolutional LSTM: `nn.LSTM` over 2-D maps, with convolutions for its products.

    Layer k has `weight_ih_l{k}` (4C, Cin, kh, kw), `weight_hh_l{k}` (4C, C, kh, kw) and
    `bias_l{k}` (4C), for the gates i, f, g, o, and `weight_peephole_l{k}`, for i, f, o.
    The second direction's names end in `_reverse`.

    Args:
        in_channels: Cin. A layer that only decodes from a state may have 0.
        hidden_channels: C.
        kernel_size: An int, or one per axis.
        num_layers: Each further layer reads the output of the one before.
        bias: Whether the gates have a bias.
        batch_first: Whether the input, the mask and the output are (B, T, ...). States never are.
        dropout: The probability of dropping a value between layers, in training.
        bidirectional: Also runs backwards in time, and joins the two outputs' channels.
        stride: Of the first layer's input convolution. All the others keep the map's size.
        padding: Of that convolution: "same", which gives ceil(size / stride), "valid", or ints.
        dilation: Of that convolution.
        padding_mode: Of every convolution: "zeros", "reflect", "replicate" or "circular".
        peephole: Lets the gates see c. True has a weight per channel, and a map size such as
            (H, W) has one per position.
        activation: Of the candidate and of c: "tanh", "relu", "sigmoid", "identity",
            "hard_sigmoid" (x / 6 + 0.5, clipped) or "hard_sigmoid_keras2" (x / 5 + 0.5, clipped).
        gate_activation: Of the gates i, f and o, from the same list.
        return_sequences: If False, the output is only the last layer's final h.
        recompute: Saves most of the training memory, by running the forward pass again.

    Example:
        >>> layer = ConvLSTM(3, 16, kernel_size=3, num_layers=2)
        >>> output, (h_n, c_n) = layer(torch.randn(10, 4, 3, 32, 32))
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
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        stride: PerAxis = 1,
        padding: str | PerAxis = "same",
        dilation: PerAxis = 1,
        padding_mode: str = "zeros",
        peephole: bool | PerAxis = False,
        activation: str = "tanh",
        gate_activation: str = "sigmoid",
        return_sequences: bool = True,
        recompute: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(locals())


class ConvLSTM1d(ConvLSTM):
    """:class:`ConvLSTM` over 1-D maps, (T, B, Cin, L).

    Example:
        >>> ConvLSTM1d(3, 16)(torch.randn(10, 2, 3, 32))[0].shape
        torch.Size([10, 2, 16, 32])
    """

    map_axes = 1


class ConvLSTM3d(ConvLSTM):
    """:class:`ConvLSTM` over 3-D maps, (T, B, Cin, D, H, W).

    Example:
        >>> ConvLSTM3d(3, 16)(torch.randn(10, 2, 3, 4, 8, 8))[0].shape
        torch.Size([10, 2, 16, 4, 8, 8])
    """

    map_axes = 3
