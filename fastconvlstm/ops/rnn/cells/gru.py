"""The GRU that resets h before the candidate's convolution (Ballas et al., 2016)."""

from fastconvlstm.ops.rnn.cells.cell import Cell, States, Step


def _step(step: Step, states: States) -> States:
    (hidden,) = states
    convolve_gates, convolve_candidate = step.convolutions
    input_reset, input_update, input_candidate = step.from_input.chunk(3, 1)
    hidden_reset, hidden_update = convolve_gates(hidden).chunk(2, 1)
    reset = step.gate_activation(input_reset + hidden_reset)
    update = step.gate_activation(input_update + hidden_update)
    candidate = step.activation(input_candidate + convolve_candidate(reset * hidden))
    return ((1 - update) * candidate + update * hidden,)


GRU = Cell(
    name="gru",
    gates="rzn",
    stages=("rz", "n"),
    states=("h",),
    parameter=None,
    saves=("r", "z", "n", "h"),
    step=_step,
)
