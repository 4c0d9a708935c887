"""The recurrent layers outside Python: ONNX, tracing and scripting."""

import io

import pytest
import torch
from torch import nn
from torch.export import Dim

from fastconvlstm import ConvGRU, ConvGRUCell, ConvLSTM, ConvLSTMCell, compat
from tests.agreement import assert_same

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning",
    "ignore::fastconvlstm.SlowPathWarning",
    "ignore:.*(deprecated|legacy)",
)


def make_frames(first, second=2, map_size=(6, 7)):
    return torch.randn(first, second, 3, *map_size)


def export_to_onnx(model, arguments=(), **options):
    """Gives a function that runs the exported model in ONNX Runtime."""
    onnxruntime = pytest.importorskip("onnxruntime")
    if options.get("dynamo", True):
        program = torch.onnx.export(model, arguments, verbose=False, **options)
        data = program.model_proto.SerializeToString()
    else:
        torch.onnx.export(model, arguments, file := io.BytesIO(), **options)
        data = file.getvalue()
    session = onnxruntime.InferenceSession(data, providers=["CPUExecutionProvider"])

    def run(*tensors):
        feed = zip(session.get_inputs(), tensors, strict=True)
        arrays = session.run(None, {each.name: value.numpy(force=True) for each, value in feed})
        return [torch.from_numpy(array) for array in arrays]

    return run


class Forecaster(nn.Module):
    """Reads padded clips in both directions, and predicts as many frames as it was given."""

    def __init__(self):
        super().__init__()
        options = {"bidirectional": True, "batch_first": True}
        self.encoder = ConvGRU(3, 5, reset_after=True, return_sequences=False, **options)
        self.decoder = ConvGRU(0, 5, **options)

    def forward(self, clips, lengths):
        _, state = self.encoder(clips, lengths=lengths)
        return self.decoder(None, state, steps=clips.shape[1])[0]


def test_onnx_runs_a_layer_at_other_lengths_batches_and_map_sizes():
    layer = ConvLSTM(3, 5, (3, 2), peephole=True, stride=(2, 1)).eval()
    sizes = (dict.fromkeys((0, 1, 3, 4), Dim.DYNAMIC),)
    run = export_to_onnx(layer, (make_frames(4),), dynamic_shapes=sizes)
    for frames in (make_frames(1, 1), make_frames(9, 3, (9, 5))):
        assert_same(run(frames), layer(frames))


def test_onnx_takes_lengths_reverses_and_decodes():
    model, sizes = Forecaster().eval(), ({1: Dim.DYNAMIC}, None)
    run = export_to_onnx(model, (make_frames(2, 4), torch.tensor([4, 3])), dynamic_shapes=sizes)
    arguments = make_frames(2, 7), torch.tensor([2, 7])
    assert_same(run(*arguments), model(*arguments))


def test_an_exported_program_converts_to_onnx():
    layer = ConvLSTM(3, 5, stride=2).eval()
    program = torch.export.export(layer, (make_frames(4),), dynamic_shapes=({0: Dim("steps")},))
    frames = make_frames(6)
    assert_same(export_to_onnx(program)(frames), layer(frames))


@pytest.mark.parametrize(("kind", "dynamo"), [(ConvGRUCell, True), (ConvLSTMCell, False)])
def test_onnx_runs_a_cell_with_its_state(kind, dynamo):
    cell, frames = kind(3, 5).eval(), make_frames(3)
    run = export_to_onnx(cell, (frames[0], cell(frames[0])), dynamo=dynamo)
    state = cell(frames[1])
    assert_same(run(frames[2], *([state] if dynamo else state)), cell(frames[2], state))


def test_the_older_exporter_says_that_it_fixes_the_length():
    model = nn.Sequential(ConvLSTM(3, 5, (3, 2), bidirectional=True, stride=2)).eval()
    axes = {"input_names": ["frames"], "dynamic_axes": {"frames": {0: "steps"}}}
    with pytest.warns(torch.jit.TracerWarning, match="only run sequences of 3 steps.*dynamo=True"):
        run = export_to_onnx(model, (make_frames(3),), dynamo=False, **axes)
    frames = make_frames(3)
    assert_same(run(frames), model(frames))
    for steps in (2, 6):
        with pytest.raises(Exception, match="Split"):
            run(make_frames(steps))


@pytest.mark.torchscript
def test_a_traced_layer_runs_new_frames_of_its_own_length_only():
    layer, frames = ConvGRU(3, 5), make_frames(4)
    traced = torch.jit.trace(layer, make_frames(4))
    assert_same(traced(frames), layer(frames))
    with pytest.raises(RuntimeError, match="Expected 4 elements"):
        traced(make_frames(5))


def test_exporting_a_packed_sequence_names_the_way_that_works():
    packed = nn.utils.rnn.pack_sequence([make_frames(2)[:, 0]])
    with pytest.raises(TypeError, match="input: expected padded frames, with lengths"):
        torch.export.export(ConvLSTM(3, 5), (packed,))


@pytest.mark.parametrize(
    "module",
    [ConvLSTM(3, 5), ConvGRUCell(3, 5), compat.ConvLSTM(3, 5, 3, 1), compat.ConvLSTMCell(3, 5, 3)],
    ids=lambda module: type(module).__name__,
)
@pytest.mark.torchscript
def test_scripting_names_the_way_that_works(module):
    with pytest.raises(RuntimeError, match=r"^torch.jit.script cannot .* torch.export.export"):
        torch.jit.script(nn.Sequential(module))
