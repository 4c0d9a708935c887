"""fastconvlstm, through its public modules."""

from collections.abc import Sequence
from contextlib import nullcontext

from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from bench.convlstm.case import Case, as_call
from bench.registry import Call
from fastconvlstm import cached_weights, compat


def build(case: Case, mode: str) -> Call:
    return {"layer": _layer, "cell": _cell, "compat": _compat}[case.interface](case, mode)


def _layer(case: Case, mode: str) -> Call:
    layer = case.module()
    mask = case.mask()
    lengths = None if mask is None else mask.sum(0).cpu()

    def forward(frames: Tensor) -> list[Tensor]:
        match case.call_option:
            case "steps":
                output, _ = layer(None, frames.chunk(2), steps=case.steps)
            case "mask":
                output, _ = layer(frames, mask=mask)
            case "packed" if lengths is not None:
                packed, _ = layer(pack_padded_sequence(frames, lengths))
                output, _ = pad_packed_sequence(packed)
            case _:
                output, _ = layer(frames, lengths=lengths)
        return [output]

    return as_call(case, mode, forward, list(layer.parameters()))


def _cell(case: Case, mode: str) -> Call:
    cell = case.module("Cell")

    def forward(frames: Tensor) -> list[Tensor]:
        outputs, state = [], None
        with cached_weights() if case.caches_weights else nullcontext():
            for frame in frames.unbind():
                state = cell(frame, state)
                outputs.append(state[0] if case.cell == "LSTM" else state)
        return outputs

    return as_call(case, mode, forward, list(cell.parameters()))


def _compat(case: Case, mode: str) -> Call:
    channels = [case.in_channels, case.hidden_channels]
    kernel_size = (case.kernel, case.kernel)
    layer = compat.ConvLSTM(channels[0], channels[1], kernel_size, 1, batch_first=True)
    saved = dict(zip(layer.state_dict(), case.joined_weights(), strict=True))
    layer.to(case.device).load_state_dict(saved)

    def arrange(gradients: Sequence[Tensor]) -> list[Tensor]:
        return [*gradients[0].split(channels, 1), gradients[1]]

    return as_call(case, mode, lambda frames: layer(frames)[0], list(layer.parameters()), arrange)
