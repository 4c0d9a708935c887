"""A sequence, or one step, of any cell, on tensors laid out as users have them."""

from typing import Any

from torch import Tensor

from fastconvlstm.functional.geometry import resolve_geometry
from fastconvlstm.functional.layer import Settings, run_layer
from fastconvlstm.functional.sequences import (
    Lengths,
    disown,
    from_time_first,
    to_batch,
    to_step,
)
from fastconvlstm.ops.rnn.cells import CELLS, Cell
from fastconvlstm.ops.rnn.checks import check_weight_hh
from fastconvlstm.ops.rnn.problem import Operands

# weight_ih, weight_hh, the bias and the cell's own parameter.
Weights = tuple[Tensor | None, Tensor, Tensor | None, Tensor | None]


def resolve_settings(
    cell: Cell,
    weight_hh: Tensor,
    geometry: tuple[Any, Any, Any, str],
    activations: tuple[str, str],
    gate_order: str,
    **flags: bool,
) -> Settings:
    """Those of a function's arguments.

    `geometry` is the stride, the padding, the dilation and the padding mode. `activations` ends
    with the gates'. `flags` are fields of `Settings`.
    """
    if not isinstance(weight_hh, Tensor) or not 3 <= weight_hh.dim() <= 5:
        check_weight_hh(weight_hh, cell)
    stride, padding, dilation, padding_mode = geometry
    resolved = resolve_geometry(stride, padding, dilation, weight_hh.dim() - 2)
    others: dict[str, Any] = {name: bool(flag) for name, flag in flags.items()}
    return Settings(cell.name, gate_order, *activations, padding_mode, resolved, **others)


def to_operands(
    input: Tensor | None, weights: Weights, states: Any, mask: Tensor | None = None
) -> Operands:
    if input is None:
        weights = (None, *weights[1:])
    return Operands(input, *weights, *states, mask=mask)  # type: ignore[misc]


def to_hx(states: Any) -> Any:
    """A lone state is a tensor, as in `nn.GRU`, and several are a tuple, as in `nn.LSTM`."""
    return states[0] if len(states) == 1 else tuple(states)


def run_sequence(
    input: Tensor | None,
    weights: Weights,
    hx: Any,
    settings: Settings,
    lengths: Lengths | None = None,
    mask: Tensor | None = None,
    steps: int | None = None,
) -> tuple[Tensor, Any]:
    cell, batch_first = CELLS[settings.cell], settings.batch_major
    batch = to_batch(input, hx, lengths, mask, steps, batch_first, cell, weights[1].dim() - 2)
    operands = to_operands(batch.input, weights, batch.states, batch.mask)
    results = run_layer(operands, batch.steps, settings)
    states = results.states()
    if not batch.batched:
        states = tuple(disown(state.squeeze(0)) for state in states)
    if results.output is None:
        return states[0].clone(), to_hx(states)
    return from_time_first(results.output, batch.batched, batch_first), to_hx(states)


def run_step(input: Tensor | None, weights: Weights, hx: Any, settings: Settings) -> Any:
    cell = CELLS[settings.cell]
    # First the call of a loop, where every microsecond counts. The op's checks cover it.
    if type(input) is Tensor and input.dim() == weights[1].dim():
        if len(cell.states) == 1:
            if type(hx) is Tensor:
                return run_layer(Operands(input.unsqueeze(0), *weights, hx), 1, settings).h_n
        elif type(hx) in (tuple, list) and len(hx) == len(cell.states):
            return run_layer(Operands(input.unsqueeze(0), *weights, *hx), 1, settings)[1:]
    input, starts, batched = to_step(input, hx, cell, weights[1].dim() - 2)
    states = run_layer(to_operands(input, weights, starts), 1, settings).states()
    return to_hx(states if batched else [disown(state.squeeze(0)) for state in states])
