"""The LSTM, with optional peepholes (Shi et al., 2015)."""

from collections.abc import Sequence

from torch import Tensor

from fastconvlstm.ops.rnn.cells.cell import Cell, CellParameter, Function, States, Step


def update(
    gates: Sequence[Tensor],
    cell: Tensor,
    peephole: Tensor | None,
    activation: Function,
    gate_activation: Function,
) -> tuple[Tensor, Tensor]:
    """Gives the new h and c from the sums of the gates i, f, g and o."""
    input_gate, forget_gate, candidate, output_gate = gates
    if peephole is not None:
        input_peephole, forget_peephole, output_peephole = peephole.chunk(3)
        input_gate = input_gate + input_peephole * cell
        forget_gate = forget_gate + forget_peephole * cell
    cell = gate_activation(forget_gate) * cell + gate_activation(input_gate) * activation(candidate)
    if peephole is not None:
        output_gate = output_gate + output_peephole * cell
    return gate_activation(output_gate) * activation(cell), cell


def _step(step: Step, states: States) -> States:
    hidden, cell = states
    gates = (step.from_input + step.convolutions[0](hidden)).chunk(4, 1)
    return update(gates, cell, step.parameter, step.activation, step.gate_activation)


LSTM = Cell(
    name="lstm",
    gates="ifgo",
    stages=("ifgo",),
    states=("h", "c"),
    parameter=CellParameter("peephole", width=3, may_vary_over_map=True),  # For i, f and o.
    saves=("i", "f", "g", "o", "c"),
    step=_step,
)
