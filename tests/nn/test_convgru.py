"""What is particular to the ConvGRU. The tests of random options cover it beside the ConvLSTM."""

import pytest
import torch
from torch import nn

import fastconvlstm
from fastconvlstm import ConvGRU, ConvGRUCell, functional
from tests.agreement import assert_same, random_loss, with_gradients

both_forms = pytest.mark.parametrize("reset_after", [False, True])


@pytest.fixture
def frames():
    return torch.randn(4, 2, 3, 6, 7, requires_grad=True)


def test_parameters_have_the_documented_names_shapes_and_values():
    layer = ConvGRU(3, 5, (3, 1), reset_after=True)
    assert {name: value.shape for name, value in layer.state_dict().items()} == {
        "weight_ih_l0": (15, 3, 3, 1),
        "weight_hh_l0": (15, 5, 3, 1),
        "bias_l0": (15,),
        "bias_hn_l0": (5,),
    }
    assert not torch.cat([layer.bias_l0, layer.bias_hn_l0]).any()
    assert repr(layer) == "ConvGRU(3, 5, kernel_size=(3, 1), reset_after=True)"
    assert list(ConvGRUCell(3, 5).state_dict()) == ["weight_ih", "weight_hh", "bias"]
    assert list(ConvGRUCell(0, 5, bias=False, reset_after=True).state_dict()) == ["weight_hh"]


def test_one_pixel_is_torchs_gru():
    gru = nn.GRU(3, 5, 2, bidirectional=True)
    layer, weights = ConvGRU(3, 5, 1, 2, bidirectional=True, reset_after=True), gru.state_dict()
    for suffix in layer._suffixes:
        of_input, of_hidden = weights.pop("bias_ih" + suffix), weights.pop("bias_hh" + suffix)
        weights["bias" + suffix] = of_input + nn.functional.pad(of_hidden[:10], (0, 5))
        weights["bias_hn" + suffix] = of_hidden[10:]
    layer.load_state_dict({n: w[..., None, None] if w.dim() > 1 else w for n, w in weights.items()})
    tensors = [torch.randn(4, 2, size, requires_grad=True) for size in (3, 5)]
    found = [each[..., 0, 0] for each in layer(*(each[..., None, None] for each in tensors))]
    assert_same(with_gradients(found, tensors), with_gradients(gru(*tensors), tensors))


@both_forms
def test_the_layer_the_cell_and_the_functions_agree(frames, reset_after):
    layer = ConvGRU(3, 5, reset_after=reset_after)
    cell = ConvGRUCell(3, 5, reset_after=reset_after)
    cell.load_state_dict({name[:-3]: value for name, value in layer.state_dict().items()})
    output, h_n = layer(frames)
    hidden = None
    for frame, expected in zip(frames, output, strict=True):
        hidden = cell(frame, hidden)
        assert_same(hidden, expected)

    weights = [each.roll(5, 0) for each in (cell.weight_ih, cell.weight_hh, cell.bias)]
    options = {"reset_after": reset_after, "bias_hn": cell.bias_hn, "gate_order": "nrz"}
    assert_same(functional.conv_gru(frames, *weights, **options), (output, h_n[0]))
    assert_same(functional.conv_gru_cell(frames[1], *weights, output[0], **options), output[1])


@both_forms
def test_autocast_keeps_h_in_float32_so_that_small_updates_add_up(reset_after):
    layer = ConvGRU(1, 1, 1, reset_after=reset_after)
    with torch.no_grad():
        layer.weight_ih_l0.zero_()
        layer.weight_hh_l0.zero_()
        layer.bias_l0.copy_(torch.tensor([0.0, 7.0, 0.0]))  # Each step keeps 99.9% of h.
        with torch.autocast("cpu", torch.bfloat16):
            output, h_n = layer(torch.zeros(100, 1, 1, 2, 2), torch.ones(1, 1, 1, 2, 2))
    assert (output.dtype, h_n.dtype) == (torch.bfloat16, torch.float32)
    assert_same(h_n, torch.full_like(h_n, torch.tensor(7.0).sigmoid().item() ** 100), 1e-4)


@both_forms
def test_a_gradient_penalty_and_results_changed_in_place(frames, reset_after):
    layer = ConvGRU(3, 5, reset_after=reset_after)

    def penalise():
        loss = random_loss([each.mul_(2) for each in layer(frames)])
        (slope,) = torch.autograd.grad(loss, frames, create_graph=True)
        return with_gradients(loss + slope.square().sum(), frames, layer)

    with fastconvlstm.backend("reference"):
        expected = penalise()
    with pytest.warns(fastconvlstm.SlowPathWarning, match="conv_gru .* a second derivative"):
        assert_same(penalise(), expected)


def test_wrong_arguments_are_named(frames):
    cell, hidden = ConvGRUCell(3, 5), torch.zeros(2, 5, 6, 7)
    weights = cell.weight_ih, cell.weight_hh
    for call, message in (
        (lambda: cell(frames[0], (hidden, hidden)), "h_0: expected a tensor, got tuple"),
        (lambda: cell(frames[0], hidden[:1]), r"h_0: expected shape \(2, 5, 6, 7\)"),
        (lambda: functional.conv_gru(frames, *weights, bias_hn=hidden), "bias_hn: expected None"),
        (
            lambda: functional.conv_gru(frames, *weights, reset_after=True, bias_hn=cell.bias),
            r"bias_hn: expected shape \(5,\)",
        ),
        (lambda: functional.conv_gru(frames, *weights, gate_order="ifgo"), "an order of 'rzn'"),
        (lambda: functional.conv_lstm(frames, *weights), r"weight_hh: expected shape \(4 \*"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            call()
