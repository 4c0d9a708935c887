import pytest
import torch
from torch import nn

from fastconvlstm import ConvLSTM, ConvLSTMCell
from fastconvlstm.compat import convert_state_dict
from tests.agreement import assert_same
from tests.compat.originals import HzzoneCell, JoinedCell, NdrplzStack, OpenSTLCell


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


@pytest.mark.parametrize("source", ["ndrplz", "torchgeo", "utae-paps", "metnet"])
def test_a_stack_of_cells_becomes_one_module(source):
    original, frames = NdrplzStack(3, [5, 5], [3, 3]), torch.randn(2, 4, 3, 6, 7)
    layer = load(ConvLSTM(3, 5, 3, 2, batch_first=True), original.state_dict(), source)
    assert_same(layer(frames)[0], original(frames)[0][-1])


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
        ({"conv3x3_dws.weight": torch.zeros(1)}, ConvLSTMCell(3, 5), "rvt", "got a variant"),
        ({"conv_x.1.weight": torch.zeros(1)}, ConvLSTMCell(3, 5), "openstl", "got a variant"),
        (HzzoneCell(3, 5, (6, 7)).state_dict(), ConvLSTM(3, 5), "hzzone", r"peephole: .*\(6, 7\)"),
    ],
)
def test_weights_that_do_not_fit_are_refused(saved, model, source, message):
    with pytest.raises(ValueError, match=message):
        convert_state_dict(saved, model, source)
