"""fastconvlstm, through its public modules."""

from torch import Tensor

from bench.convlstm.case import Case, as_call
from bench.registry import Call


def build(case: Case, mode: str) -> Call:
    return {"layer": _layer, "cell": _cell}[case.interface](case, mode)


def _layer(case: Case, mode: str) -> Call:
    layer = case.module()
    return as_call(case, mode, lambda frames: [layer(frames)[0]], list(layer.parameters()))


def _cell(case: Case, mode: str) -> Call:
    cell = case.module("Cell")

    def forward(frames: Tensor) -> list[Tensor]:
        outputs, state = [], None
        for frame in frames.unbind():
            state = cell(frame, state)
            outputs.append(state[0])
        return outputs

    return as_call(case, mode, forward, list(cell.parameters()))
