"""One ConvLSTM layer, or one step of it, as a function of its weights."""

from torch import Tensor

from fastconvlstm.functional.geometry import PerAxis, resolve_geometry
from fastconvlstm.functional.layer import Settings, run_layer
from fastconvlstm.functional.sequences import (
    Lengths,
    disown,
    from_time_first,
    to_batch,
    to_step,
)
from fastconvlstm.ops.rnn.cells import LSTM
from fastconvlstm.ops.rnn.checks import check_weight_hh
from fastconvlstm.ops.rnn.problem import Operands, State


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
    check_weight_hh(weight_hh, LSTM)
    map_axes = weight_hh.dim() - 2
    input, h_0, c_0, mask, steps, batched = to_batch(
        input, hx, lengths, mask, steps, batch_first, map_axes
    )
    weight_ih = None if input is None else weight_ih
    operands = Operands(input, weight_ih, weight_hh, bias, peephole, h_0, c_0, mask)
    settings = Settings(
        activation,
        gate_activation,
        gate_order,
        padding_mode,
        resolve_geometry(stride, padding, dilation, map_axes),
        reverse=bool(reverse),
        return_sequences=bool(return_sequences),
        batch_major=bool(batch_first),
        recompute=bool(recompute),
    )
    output, h_n, c_n = run_layer(operands, steps, settings)
    if not batched:
        h_n, c_n = disown(h_n.squeeze(0)), disown(c_n.squeeze(0))
    if output is None:
        return h_n.clone(), (h_n, c_n)
    return from_time_first(output, batched, batch_first), (h_n, c_n)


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
    if (
        isinstance(input, Tensor)
        and isinstance(weight_hh, Tensor)
        and input.dim() == weight_hh.dim()
        and isinstance(hx, (tuple, list))
        and len(hx) == 2
    ):  # The call of a loop, where every microsecond counts. The op's checks cover it.
        input, (h_0, c_0), batched = input.unsqueeze(0), hx, True
    else:
        check_weight_hh(weight_hh, LSTM)
        input, h_0, c_0, batched = to_step(input, hx, weight_hh.dim() - 2)
        weight_ih = None if input is None else weight_ih
    operands = Operands(input, weight_ih, weight_hh, bias, peephole, h_0, c_0, None)
    geometry = resolve_geometry(stride, padding, dilation, weight_hh.dim() - 2)
    settings = Settings(activation, gate_activation, gate_order, padding_mode, geometry)
    _, h, c = run_layer(operands, 1, settings)
    return (h, c) if batched else (disown(h.squeeze(0)), disown(c.squeeze(0)))
