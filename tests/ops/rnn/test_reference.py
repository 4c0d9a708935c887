"""The oracle, against truths that do not depend on it."""

import pytest
import torch
import torch.nn.functional as F

from fastconvlstm.ops.rnn import reference
from fastconvlstm.ops.rnn.problem import Operands, Options
from tests.agreement import assert_same, with_gradients
from tests.ops.rnn.cases import make_call, random_case


def test_one_pixel_is_an_lstm():
    lstm = torch.nn.LSTM(3, 5, bidirectional=True).double()
    frames, h_0, c_0 = (
        torch.randn(shape, dtype=torch.float64, requires_grad=True)
        for shape in ((4, 2, 3), (2, 2, 5), (2, 2, 5))
    )
    directions = []
    for index, (weight_ih, weight_hh, bias_ih, bias_hh) in enumerate(lstm.all_weights):
        maps = [each[..., None, None] for each in (frames, weight_ih, weight_hh, h_0, c_0)]
        operands = Operands(
            *maps[:3], bias_ih + bias_hh, None, maps[3][index], maps[4][index], None
        )
        options = Options("reference", 4, torch.float64, torch.float64, reverse=index == 1)
        directions.append([each[..., 0, 0] for each in reference.conv_rnn(operands, options)])
    outputs, hiddens, cells = zip(*directions, strict=True)
    results = torch.cat(outputs, 2), torch.stack(hiddens), torch.stack(cells)
    sources = frames, h_0, c_0, lstm
    expected = with_gradients(lstm(frames, (h_0, c_0)), sources)
    assert_same(with_gradients(results, sources), expected, 1e-12)


def test_one_pixel_is_a_gru():
    gru = torch.nn.GRU(3, 5).double()
    frames, h_0 = (torch.randn(each, dtype=torch.float64) for each in ((4, 2, 3), (1, 2, 5)))
    weight_ih, weight_hh, bias_ih, bias_hh = gru.all_weights[0]
    input, weight_ih, weight_hh, h = (
        each[..., None] for each in (frames.requires_grad_(), weight_ih, weight_hh, h_0[0])
    )
    bias = bias_ih + F.pad(bias_hh[:10], (0, 5))
    operands = Operands(input, weight_ih, weight_hh, bias, bias_hh[10:], h, None, None)
    options = Options("reference", 4, h.dtype, h.dtype, cell="gru_reset_after", gate_order="rzn")
    output, h_n, _ = reference.conv_rnn(operands, options)
    found = with_gradients((output[..., 0], h_n[None, ..., 0]), (frames, gru))
    assert_same(found, with_gradients(gru(frames, h_0), (frames, gru)), 1e-12)


@pytest.mark.parametrize("seed", range(12))
def test_gradients_match_finite_differences(seed):
    case = random_case(seed, dtype=torch.float64, steps=3, hidden_channels=2, frozen=())
    operands, options = make_call(case)

    def run(*tensors):
        results = reference.conv_rnn(Operands(*tensors), options)
        return tuple(result for result in results if result is not None)

    assert torch.autograd.gradcheck(run, tuple(operands), fast_mode=True)


def test_the_hard_sigmoids_follow_their_definitions():
    values, functions = torch.linspace(-4, 4, 33), reference.ACTIVATION_FUNCTIONS
    assert_same(functions["hard_sigmoid"](values), F.hardsigmoid(values), 1e-6)
    assert_same(functions["hard_sigmoid_keras2"](values), (0.2 * values + 0.5).clamp(0, 1), 1e-6)
