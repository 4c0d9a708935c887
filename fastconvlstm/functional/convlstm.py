"""One ConvLSTM layer, or one step of it, as a function of its weights."""

from torch import Tensor

from fastconvlstm.functional.geometry import PerAxis
from fastconvlstm.functional.recurrent import resolve_settings, run_sequence, run_step
from fastconvlstm.functional.sequences import Lengths
from fastconvlstm.ops.rnn.cells import LSTM

State = tuple[Tensor, Tensor]  # h and c


def conv_lstm(
    input: Tensor | None,
    weight_ih: Tensor | None,
    weight_hh: Tensor,
    bias: Tensor | None = None,
    hx: State | None = None,
    *,
    peephole: Tensor | None = None,
    lengths: Lengths | None = None,
    mask: Tensor | None = None,
    steps: int | None = None,
    batch_first: bool = False,
    reverse: bool = False,
    stride: PerAxis = 1,
    padding: str | PerAxis = "same",
    dilation: PerAxis = 1,
    padding_mode: str = "zeros",
    activation: str = "tanh",
    gate_activation: str = "sigmoid",
    gate_order: str = "ifgo",
    return_sequences: bool = True,
    recompute: bool = False,
) -> tuple[Tensor, State]:
    """Runs one ConvLSTM layer, in one direction, over a sequence of 1-D, 2-D or 3-D maps.

    The options that are not described here are those of :class:`fastconvlstm.ConvLSTM`.

    Args:
        input: (T, B, Cin, *map), or (B, T, Cin, *map) if `batch_first`, or (T, Cin, *map).
            None decodes `steps` steps from `hx`.
        weight_ih: (4C, Cin, *kernel). If None, `input` has 4C channels and is added to the gates.
        weight_hh: (4C, C, *kernel).
        bias: (4C,).
        hx: (h_0, c_0), each (B, C, *map), or (C, *map) if unbatched. None is zero.
        peephole: (3C,) or (3C, *map), for the gates i, f and o.
        reverse: Runs from the last step to the first. Each output stays at its own step.
        gate_order: The order of the gates on the 4C axis, such as "ifog".

    Returns:
        The output, shaped like `input` with C channels, and (h_n, c_n), shaped like `hx`.

    Example:
        >>> weight_ih, weight_hh = torch.randn(32, 3, 3, 3), torch.randn(32, 8, 3, 3)
        >>> output, (h_n, c_n) = conv_lstm(torch.randn(10, 2, 3, 16, 16), weight_ih, weight_hh)
        >>> output.shape
        torch.Size([10, 2, 8, 16, 16])
    """
    settings = resolve_settings(
        LSTM,
        weight_hh,
        (stride, padding, dilation, padding_mode),
        (activation, gate_activation),
        gate_order,
        reverse=reverse,
        return_sequences=return_sequences,
        batch_major=batch_first,
        recompute=recompute,
    )
    weights = weight_ih, weight_hh, bias, peephole
    return run_sequence(input, weights, hx, settings, lengths, mask, steps)


def conv_lstm_cell(
    input: Tensor | None,
    weight_ih: Tensor | None,
    weight_hh: Tensor,
    bias: Tensor | None = None,
    hx: State | None = None,
    *,
    peephole: Tensor | None = None,
    stride: PerAxis = 1,
    padding: str | PerAxis = "same",
    dilation: PerAxis = 1,
    padding_mode: str = "zeros",
    activation: str = "tanh",
    gate_activation: str = "sigmoid",
    gate_order: str = "ifgo",
) -> State:
    """Runs one step of :func:`conv_lstm` on `input`, (B, Cin, *map) or (Cin, *map) or None.

    Example:
        >>> weight_ih, weight_hh = torch.randn(32, 3, 3, 3), torch.randn(32, 8, 3, 3)
        >>> h, c = conv_lstm_cell(torch.randn(2, 3, 16, 16), weight_ih, weight_hh)
        >>> h.shape
        torch.Size([2, 8, 16, 16])
    """
    geometry, activations = (stride, padding, dilation, padding_mode), (activation, gate_activation)
    settings = resolve_settings(LSTM, weight_hh, geometry, activations, gate_order)
    return run_step(input, (weight_ih, weight_hh, bias, peephole), hx, settings)
