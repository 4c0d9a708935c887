"""Capturing the layers: torch.compile and torch.export."""

import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.export import Dim

import fastconvlstm
from fastconvlstm import ConvGRU, ConvGRUCell, ConvLSTM, ConvLSTMCell
from tests.agreement import assert_same, with_gradients

EVERYTHING = {"num_layers": 2, "bidirectional": True, "peephole": True, "batch_first": True}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def make_frames(first=4, second=2):
    return torch.randn(first, second, 3, 6, 7, requires_grad=True)


def ops_of(graph):
    return [str(node.target) for node in graph.nodes if "fastconvlstm" in str(node.target)]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (ConvLSTM, EVERYTHING),
        (ConvGRU, {"recompute": True, "reset_after": True}),
        (ConvLSTM, {"stride": 2, "num_layers": 2, "return_sequences": False}),
    ],
)
def test_one_graph_serves_any_batch_and_length(kind, options):
    layer, counter = kind(3, 5, **options), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, fullgraph=True, backend=counter)
    counts = []
    for first, second in ((10, 2), (11, 4), (9, 3), (18, 5), (13, 2)):
        frames = make_frames(first, second)
        mask = torch.rand(first, second) < 0.8
        assert_same(
            with_gradients(compiled(frames, mask=mask), frames, layer),
            with_gradients(layer(frames, mask=mask), frames, layer),
        )
        counts.append(counter.frame_count)
    assert counts == [1, 2, 2, 2, 2]  # The first graph has fixed sizes.
    assert len(ops_of(counter.graphs[-1].graph)) == len(layer._suffixes)


def test_one_graph_serves_any_map_size_behind_a_stride():
    cell, counter = ConvGRUCell(3, 5, stride=2), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(cell, fullgraph=True, dynamic=True, backend=counter)
    for size in (13, 11, 12, 14):  # "same" pads odd and even sizes differently.
        frame = torch.randn(2, 3, size, size + 7)
        hidden = cell(frame).detach()
        assert_same(compiled(frame, hidden), cell(frame, hidden))
    assert counter.frame_count == 1


def test_inductor_trains_and_infers():
    layer, frames = ConvLSTM(3, 5, batch_first=True), make_frames()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    assert_same(
        with_gradients(compiled(frames), frames, layer),
        with_gradients(layer(frames), frames, layer),
    )
    with torch.no_grad():
        assert_same(compiled(frames), layer(frames))


@pytest.mark.parametrize("lengths", [[4, 2], torch.tensor([4, 2])])
def test_a_compiled_layer_takes_lengths_and_decodes(lengths):
    layer, frames = ConvLSTM(3, 5), make_frames()

    def forecast(frames, lengths):
        return layer(None, layer(frames, lengths=lengths)[1], steps=3)

    compiled = torch.compile(forecast, fullgraph=True, backend="aot_eager")
    assert_same(compiled(frames, lengths), forecast(frames, lengths))


def test_a_compiled_layer_takes_a_packed_sequence():
    layer, frames = ConvLSTM(3, 5), make_frames()
    packed = torch.nn.utils.rnn.pack_padded_sequence(frames.detach(), [2, 4], enforce_sorted=False)
    output, state = torch.compile(layer, backend="eager")(packed)
    expected, expected_state = layer(packed)
    assert_same((output.data, state), (expected.data, expected_state))


def test_a_compiled_cell_obeys_autocast_and_the_forced_backend():
    cell, frame = ConvLSTMCell(3, 5), make_frames()[0]
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(cell, fullgraph=True, backend=counter)
    assert_same(compiled(frame), cell(frame))
    with torch.autocast("cpu"):
        assert [state.dtype for state in compiled(frame)] == [torch.bfloat16, torch.float32]
    with fastconvlstm.backend("reference"):
        assert_same(compiled(frame), cell(frame))
    assert [len(ops_of(each.graph)) for each in counter.graphs] == [1, 1, 0]


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_saved_takes_other_sizes_and_trains(strict):
    layer, file = ConvLSTM(3, 5, **EVERYTHING), io.BytesIO()
    sizes = ({0: Dim("batch"), 1: Dim("steps")},)
    with torch.no_grad():
        program = torch.export.export(layer, (make_frames(),), dynamic_shapes=sizes, strict=strict)
    assert len(ops_of(program.graph)) == 4
    torch.export.save(program, file)
    loaded, frames = torch.export.load(io.BytesIO(file.getvalue())).module(), make_frames(3, 5)
    assert_same(with_gradients(loaded(frames), frames), with_gradients(layer(frames), frames))
