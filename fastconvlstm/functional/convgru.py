"""One ConvGRU layer, or one step of it, as a function of its weights."""

from torch import Tensor

from fastconvlstm.functional.geometry import PerAxis
from fastconvlstm.functional.recurrent import resolve_settings, run_sequence, run_step
from fastconvlstm.functional.sequences import Lengths
from fastconvlstm.ops.rnn.cells import GRU, GRU_RESET_AFTER, Cell


def conv_gru(
    input: Tensor | None,
    weight_ih: Tensor | None,
    weight_hh: Tensor,
    bias: Tensor | None = None,
    hx: Tensor | None = None,
    *,
    reset_after: bool = False,
    bias_hn: Tensor | None = None,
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
    gate_order: str = "rzn",
    return_sequences: bool = True,
    recompute: bool = False,
) -> tuple[Tensor, Tensor]:
    """Runs one ConvGRU layer, in one direction, over a sequence of 1-D, 2-D or 3-D maps.

    The options that are not described here are those of :class:`fastconvlstm.ConvGRU`.

    Args:
        input: (T, B, Cin, *map), or (B, T, Cin, *map) if `batch_first`, or (T, Cin, *map).
            None decodes `steps` steps from `hx`.
        weight_ih: (3C, Cin, *kernel). If None, `input` has 3C channels and is added to the gates.
        weight_hh: (3C, C, *kernel).
        bias: (3C,).
        hx: h_0, (B, C, *map), or (C, *map) if unbatched. None is zero.
        bias_hn: (C,), added to the candidate's convolution of h. Only with `reset_after`.
        reverse: Runs from the last step to the first. Each output stays at its own step.
        gate_order: The order of the gates on the 3C axis, such as "zrn".

    Returns:
        The output, shaped like `input` with C channels, and h_n, shaped like `hx`.

    Example:
        >>> weight_ih, weight_hh = torch.randn(24, 3, 3, 3), torch.randn(24, 8, 3, 3)
        >>> output, h_n = conv_gru(torch.randn(10, 2, 3, 16, 16), weight_ih, weight_hh)
        >>> output.shape
        torch.Size([10, 2, 8, 16, 16])
    """
    settings = resolve_settings(
        _choose_cell(reset_after, bias_hn),
        weight_hh,
        (stride, padding, dilation, padding_mode),
        (activation, gate_activation),
        gate_order,
        reverse=reverse,
        return_sequences=return_sequences,
        batch_major=batch_first,
        recompute=recompute,
    )
    weights = weight_ih, weight_hh, bias, bias_hn
    return run_sequence(input, weights, hx, settings, lengths, mask, steps)


def conv_gru_cell(
    input: Tensor | None,
    weight_ih: Tensor | None,
    weight_hh: Tensor,
    bias: Tensor | None = None,
    hx: Tensor | None = None,
    *,
    reset_after: bool = False,
    bias_hn: Tensor | None = None,
    stride: PerAxis = 1,
    padding: str | PerAxis = "same",
    dilation: PerAxis = 1,
    padding_mode: str = "zeros",
    activation: str = "tanh",
    gate_activation: str = "sigmoid",
    gate_order: str = "rzn",
) -> Tensor:
    """Runs one step of :func:`conv_gru` on `input`, (B, Cin, *map) or (Cin, *map) or None.

    Example:
        >>> weight_ih, weight_hh = torch.randn(24, 3, 3, 3), torch.randn(24, 8, 3, 3)
        >>> conv_gru_cell(torch.randn(2, 3, 16, 16), weight_ih, weight_hh).shape
        torch.Size([2, 8, 16, 16])
    """
    geometry, activations = (stride, padding, dilation, padding_mode), (activation, gate_activation)
    cell = _choose_cell(reset_after, bias_hn)
    settings = resolve_settings(cell, weight_hh, geometry, activations, gate_order)
    return run_step(input, (weight_ih, weight_hh, bias, bias_hn), hx, settings)


def _choose_cell(reset_after: bool, bias_hn: Tensor | None) -> Cell:
    if reset_after:
        return GRU_RESET_AFTER
    if bias_hn is not None:
        raise ValueError("bias_hn: expected None, since reset_after is False, got a value")
    return GRU
