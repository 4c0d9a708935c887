"""The GRU that resets after the candidate's convolution, as `nn.GRU` and cuDNN do."""

from fastconvlstm.ops.rnn.cells.cell import Cell, CellParameter, States, Step


def _step(step: Step, states: States) -> States:
    (hidden,) = states
    input_reset, input_update, input_candidate = step.from_input.chunk(3, 1)
    hidden_reset, hidden_update, hidden_candidate = step.convolutions[0](hidden).chunk(3, 1)
    if step.parameter is not None:
        hidden_candidate = hidden_candidate + step.parameter
    reset = step.gate_activation(input_reset + hidden_reset)
    update = step.gate_activation(input_update + hidden_update)
    candidate = step.activation(input_candidate + reset * hidden_candidate)
    return ((1 - update) * candidate + update * hidden,)


GRU_RESET_AFTER = Cell(
    name="gru_reset_after",
    gates="rzn",
    stages=("rzn",),
    states=("h",),
    parameter=CellParameter("bias_hn", width=1, may_vary_over_map=False),
    saves=("r", "z", "n", "hidden_candidate", "h"),
    step=_step,
    kept_apart="n",
)
