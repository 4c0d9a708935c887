import pytest
import torch
from torch import nn

from fastconvlstm import ConvGRU, ConvGRUCell, ConvLSTM, ConvLSTMCell
from fastconvlstm.compat import Source, check_conversion, convert_state_dict
from tests.agreement import assert_same, with_gradients
from tests.compat.originals import (
    HzzoneCell,
    JoinedCell,
    JoinedGRUCell,
    MetNetGRUCell,
    NdrplzStack,
    OpenSTLCell,
)


def load(model, saved, source):
    model.load_state_dict(convert_state_dict(saved, model, source))
    return model


def step(cell, frame=None):
    generator = torch.Generator().manual_seed(1)
    drawn, *state = (torch.randn(2, size, 6, 7, generator=generator) for size in (3, 5, 5))
    return cell(drawn if frame is None else frame, state)


@pytest.mark.parametrize(
    ("source", "make_original", "options"),
    [
        ("ndrplz", lambda: JoinedCell(3, 5, 3, "conv", "ifog"), {}),
        ("e2vid", lambda: JoinedCell(3, 5, 3, "Gates", "ifog"), {}),
        ("rvt", lambda: JoinedCell(3, 5, 1, "conv1x1", "fiog"), {"kernel_size": 1}),
        ("openstl", lambda: OpenSTLCell(3, 5), {"bias": False}),
        ("openstl", lambda: OpenSTLCell(3, 5), {}),
        ("hzzone", lambda: HzzoneCell(3, 5, (6, 7)), {"peephole": (6, 7)}),
    ],
)
def test_a_converted_cell_computes_the_same(source, make_original, options):
    original = make_original()
    cell = load(ConvLSTMCell(3, 5, **options), original.state_dict(), source)
    assert_same(step(cell), step(original))
    assert check_conversion(cell, original) < 1e-5


@pytest.mark.parametrize("source", ["ndrplz", "torchgeo", "utae-paps", "metnet"])
def test_a_stack_of_cells_becomes_one_module(source):
    original, frames = NdrplzStack(3, [5, 5], [3, 3]), torch.randn(2, 4, 3, 6, 7)
    layer = load(ConvLSTM(3, 5, 3, 2, batch_first=True), original.state_dict(), source)
    assert_same(layer(frames)[0], original(frames)[0][-1])
    assert check_conversion(layer, original.cell_list) < 1e-5


def test_the_rest_of_a_model_is_passed_on_and_the_checkpoint_is_unchanged():
    original = nn.ModuleDict(
        {"norm": nn.BatchNorm2d(3), "rnn": JoinedCell(3, 5, 3, "Gates", "ifog")}
    )
    original.norm(torch.randn(2, 3, 4, 4))
    saved = original.state_dict()
    model = load(
        nn.ModuleDict({"norm": nn.BatchNorm2d(3), "rnn": ConvLSTMCell(3, 5)}), saved, "e2vid"
    )
    assert_same(step(model.rnn), step(original.rnn))
    assert torch.equal(model.norm.running_mean, original.norm.running_mean)
    assert saved.keys() == original.state_dict().keys()


def test_missing_peepholes_are_zero_and_a_decoder_needs_no_input():
    original = HzzoneCell(3, 5, (6, 7))
    for peephole in (original.Wci, original.Wcf, original.Wco):
        nn.init.zeros_(peephole)
    saved = {key: value for key, value in original.state_dict().items() if "Wc" not in key}
    layer = ConvLSTM(3, 5, peephole=(6, 7))
    nn.init.ones_(layer.weight_peephole_l0)
    state = step(original)
    output, _ = load(layer, saved, "hzzone")(None, [each[None] for each in state], steps=1)
    assert_same(output[0], original(torch.zeros(2, 3, 6, 7), state)[0])


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("e2vid", {"reset_gate": "r", "update_gate": "z", "out_gate": "n"}),
        ("utae-paps", {"in_conv": "zr", "out_conv": "n"}),
        ("rvm", {"ih.0": "rz", "hh.0": "n"}),
        ("metnet", None),
        (Source([("a", "rz"), ("b", "n")], z_keeps_h=False), {"a": "rz", "b": "n"}),
    ],
)
def test_a_converted_gru_computes_the_same(source, names):
    original = JoinedGRUCell(3, 5, names) if names else MetNetGRUCell(3, 5)
    cell = load(ConvGRUCell(3, 5, reset_after=not names), original.state_dict(), source)
    frame, hidden = torch.randn(2, 3, 6, 7), torch.randn(2, 5, 6, 7)
    assert_same(cell(frame, hidden), original(frame, hidden))


@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_dgmr_with_its_spectral_norm(norm):
    names = {"read_gate_conv": "r", "update_gate_conv": "z", "output_conv": "n"}
    original = JoinedGRUCell(3, 5, names, z_keeps_h=True, activation=torch.relu)
    for conv in original.children():
        norm(conv)
    original(torch.randn(1, 3, 4, 4), torch.randn(1, 5, 4, 4))
    saved = nn.ModuleDict({"cell": original}).state_dict()
    with pytest.warns(UserWarning, match="spectral normalisation is folded"):
        layer = load(ConvGRU(3, 5, activation="relu"), saved, "dgmr")
    assert check_conversion(layer, original) < 1e-5
    assert original.training


class StateFirst(ConvGRUCell):
    def forward(self, hidden, frame):
        return super().forward(frame, hidden)


def test_torchvisions_raft_gives_the_same_flow_and_gradients():
    raft = pytest.importorskip("torchvision.models.optical_flow.raft")
    sizes = {"kernel_size": ((1, 5), (5, 1)), "padding": ((0, 2), (2, 0))}
    original, block = (raft.RecurrentBlock(input_size=3, hidden_size=5, **sizes) for _ in range(2))
    block.convgru1, block.convgru2 = (StateFirst(3, 5, each) for each in sizes["kernel_size"])
    load(block, original.state_dict(), "torchvision")
    tensors = [torch.randn(2, channels, 6, 7, requires_grad=True) for channels in (5, 3)]
    assert_same(*(with_gradients(each(*tensors), tensors) for each in (block, original)))

    separable = {
        f"gru.{key.split('.')[1]}{key[7]}.{key.split('.')[2]}": value
        for key, value in original.state_dict().items()
    }
    pair = nn.ModuleList(ConvGRUCell(3, 5, each) for each in sizes["kernel_size"])
    load(nn.ModuleDict({"gru": pair}), separable, "raft")
    for cell, theirs in zip(pair, original.children(), strict=True):
        assert check_conversion(cell, theirs, call=lambda cell, x, h: cell(h, x)) < 1e-5


@pytest.mark.parametrize(
    ("make_original", "kind", "source"),
    [
        (lambda: JoinedCell(3, 5, 3, "a", "ifog"), ConvLSTMCell, Source([("a", "ifgo")])),
        (lambda: JoinedCell(3, 5, 3, "a", "ifog"), ConvLSTM, Source([("a", "ofig")])),
        (lambda: JoinedCell(3, 5, 3, "a", "ifog"), ConvLSTM, Source([("a", "ifog", "hx")])),
        (
            lambda: JoinedGRUCell(3, 5, {"a": "rz", "b": "n"}),
            ConvGRUCell,
            Source([("a", "rz"), ("b", "n")], z_keeps_h=True),
        ),
    ],
)
def test_the_check_finds_a_wrong_description(make_original, kind, source):
    original = make_original()
    with pytest.raises(ValueError, match=r"converted: expected the original's h .* off by"):
        check_conversion(load(kind(3, 5), original.state_dict(), source), original)


@pytest.mark.parametrize(
    ("convolutions", "options", "message"),
    [
        (["conv"], {}, "convolutions: expected tuples .* got 'conv'"),
        ([("conv", "ifgg")], {}, "each gate of 'ifgo' once .* got 'ifgg'"),
        ([("conv", "ifgo", "x")], {}, "got 'ifgo' for x and '' for h"),
        ([("conv", "ifgo", "xx")], {}, "reads: expected one of"),
        ([("conv", "rzn")], {}, "z_keeps_h: expected True or False"),
        ([("conv", "rzn")], {"z_keeps_h": True, "reset_after": True}, "got a joined one"),
    ],
)
def test_a_description_that_cannot_be_right_is_refused(convolutions, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Source(convolutions, **options)


E2VID = {"Gates.weight": torch.zeros(20, 8, 3, 3), "Gates.bias": torch.zeros(20)}


@pytest.mark.parametrize(
    ("saved", "model", "source", "message"),
    [
        (E2VID, ConvLSTMCell(3, 5), "mine", "source: expected one of .*'e2vid'.* got 'mine'"),
        (E2VID, ConvLSTMCell(3, 5), "ndrplz", "expected 'conv.weight' .* got .*'Gates.weight'"),
        (E2VID, ConvLSTMCell(4, 5), "e2vid", r"Gates.weight: expected shape \(20, 9, 3, 3\)"),
        (E2VID, ConvLSTMCell(3, 5, bias=False), "e2vid", "bias: expected True"),
        (E2VID, ConvLSTM(3, 5, bidirectional=True), "e2vid", "model: .* one direction"),
        (E2VID, nn.Linear(1, 1), "e2vid", "model: .* got a Linear with none"),
        (E2VID | {"norm.weight": torch.ones(20)}, ConvLSTMCell(3, 5), "e2vid", "a variant .*norm"),
        (NdrplzStack(3, [5, 5], [3, 3]).state_dict(), ConvLSTM(3, 5), "ndrplz", "cell_list.1"),
        (E2VID, ConvLSTMCell(3, 5), "raft", "model: .* ConvGRU .* got a ConvLSTMCell with none"),
        ({}, ConvGRUCell(3, 5), "metnet", "reset_after: expected True .* got False"),
        ({}, ConvGRUCell(3, 5, reset_after=True), "rvm", "reset_after: expected False"),
        ({}, ConvGRUCell(3, 5), "dgmr", "activation: expected 'relu' .* got 'tanh'"),
        ({}, ConvGRUCell(3, 5, gate_activation="relu"), "rvm", "gate_activation: .* a sigmoid"),
        (HzzoneCell(3, 5, (6, 7)).state_dict(), ConvLSTM(3, 5), "hzzone", r"peephole: .*\(6, 7\)"),
    ],
)
def test_weights_that_do_not_fit_are_refused(saved, model, source, message):
    with pytest.raises(ValueError, match=message):
        convert_state_dict(saved, model, source)
