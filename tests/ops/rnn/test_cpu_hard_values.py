"""The documented bounds, on seeded draws of the values that users really bring."""

import random

import pytest
import torch

from tests.ops.hard_values import LOSSES, VALUES, WEIGHTS
from tests.ops.rnn.cases import Case, assert_accurate, evaluate, make_call

pytestmark = pytest.mark.filterwarnings("ignore::fastconvlstm.SlowPathWarning")


def compare(operands, options, incoming):
    """Gives the kernels' results and the exact ones, after holding them to the bounds."""
    exact_operands = operands._make(
        None if each is None else each.detach().double().requires_grad_() for each in operands
    )
    plain_options = options._replace(backend="reference")
    exact_options = plain_options._replace(dtype=torch.float64, state_dtype=torch.float64)
    exact = evaluate(exact_operands, exact_options, incoming)
    plain = evaluate(operands, plain_options, incoming)
    found = evaluate(operands, options, incoming)
    for name, tensor in found.items():
        assert_accurate(name, tensor, exact[name], plain[name], torch.float32)
    return found, exact


def draw_call(seed):
    draw = random.Random(seed)
    case = Case(
        seed=seed,
        cell=draw.choice(("lstm", "lstm", "gru", "gru_reset_after")),
        steps=draw.choice((1, 3, 6)),
        in_channels=draw.choice((2, 9, 24)),
        hidden_channels=16,
        map_size=draw.choice(((24, 24), (12, 30), (7, 7))),
        kernel_size=(draw.choice((3, 3, 5)),) * 2,
        h_0=draw.random() < 0.5,
    )
    operands, options = make_call(case, "cpu")
    kinds = [draw.choice(list(each)) for each in (VALUES, VALUES, WEIGHTS, LOSSES)]
    operands.input.data.copy_(VALUES[kinds[0]](operands.input.shape))
    if operands.h_0 is not None and draw.random() < 0.5:
        operands.h_0.data.copy_(VALUES[kinds[1]](operands.h_0.shape))
        # A GRU passes it on to the output, where float32 itself cannot hold larger values to 2e-4.
        if case.cell != "lstm":
            operands.h_0.data.clamp_(-300, 300)
    for weight, maps in ((operands.weight_ih, operands.input), (operands.weight_hh, operands.h_0)):
        weight.data.copy_(WEIGHTS[kinds[2]](weight.detach()))
        # Saturated gates have gradients of pure rounding noise, in any float32 algorithm.
        if maps is not None:
            weight.data.div_(max(maps.detach().abs().max() / 30, 1))
    incoming = LOSSES[kinds[3]]((case.steps, *operands.state_shape(options)))
    return operands, options, {"output": incoming}


# The last two draw a GRU whose h is in the hundreds.
@pytest.mark.parametrize("seed", [*range(60), 1122, 1446])
def test_hard_values_weights_and_losses(seed, planner):
    planner(pixels_in_lanes=False, span=1 + seed % 2)
    compare(*draw_call(seed))


@pytest.mark.parametrize("weight", [1e2, 1e3, 1e6])
def test_a_heavily_weighted_pixel_spoils_no_other_gradient(weight):
    case = Case(steps=1, batch=1, in_channels=2, hidden_channels=16, map_size=(24, 24), h_0=False)
    operands, options = make_call(case, "cpu")
    events = operands.input.data.bernoulli_(0.05)
    events[..., 10:13, 10:13] = 0
    incoming = torch.randn(1, *operands.state_shape(options))
    incoming[..., 11, 11] *= weight
    found, exact = compare(operands, options, {"output": incoming})
    far = torch.ones(24, 24, dtype=torch.bool)
    far[10:13, 10:13] = False
    got, wanted = found["grad_input"][..., far], exact["grad_input"][..., far]
    assert (got - wanted).norm() <= 5e-5 * wanted.norm()


def test_fill_values_under_a_masked_loss_leave_the_weights_gradient_alone():
    case = Case(steps=2, in_channels=3, hidden_channels=16, map_size=(24, 24))
    operands, options = make_call(case, "cpu")
    operands.weight_ih.data.mul_(1e-6)
    operands.input.data[..., :9] = 65535
    incoming = torch.randn(2, *operands.state_shape(options))
    incoming[..., :11] = 0
    compare(operands, options, {"output": incoming})


@pytest.mark.usefixtures("each_cpu_schedule")
@pytest.mark.parametrize("cell", ["lstm", "gru", "gru_reset_after"])
@pytest.mark.parametrize("name", ["input", "h_0"])
@pytest.mark.parametrize("fill", [1e22, 9.97e36])
def test_a_gate_that_a_huge_fill_value_shuts_lets_nothing_through(fill, name, cell):
    case = Case(cell=cell, steps=2, in_channels=3, hidden_channels=8, map_size=(12, 12))
    operands, options = make_call(case, "cpu")
    getattr(operands, name).data[..., 0, 5, 5] = fill
    compare(operands, options, {"output": torch.randn(2, *operands.state_shape(options))})


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_gradients_that_nothing_reaches_are_exactly_zero(cell):
    case = Case(cell=cell, steps=2, in_channels=16, hidden_channels=16, map_size=(24, 24))
    operands, options = make_call(case, "cpu")
    incoming = torch.zeros(2, *operands.state_shape(options))
    incoming[..., 3:8, 5:9] = torch.randn(5, 4)
    found, exact = compare(operands, options, {"output": incoming})
    for name in ("grad_input", "grad_h_0"):
        assert (exact[name] == 0).any()
        assert torch.equal(found[name] == 0, exact[name] == 0), name


def test_taps_that_see_only_padding_have_a_gradient_of_exactly_zero():
    case = Case(batch=4, in_channels=16, hidden_channels=32, map_size=(3, 3), kernel_size=(7, 7))
    operands, options = make_call(case, "cpu")
    found, exact = compare(operands, options, {"h_n": torch.randn(operands.state_shape(options))})
    for name in ("grad_weight_ih", "grad_weight_hh"):
        assert (exact[name][:, :, 0] == 0).all()
        assert torch.equal(found[name] == 0, exact[name] == 0), name


def test_a_relu_on_an_empty_background_stays_shut():
    shape = {"in_channels": 8, "hidden_channels": 16, "map_size": (24, 24)}
    case = Case(steps=2, activation="relu", bias=False, h_0=False, c_0=False, **shape)
    operands, options = make_call(case, "cpu")
    operands.input.data[..., 7:, :] = 0
    found, _ = compare(operands, options, {"h_n": torch.randn(operands.state_shape(options))})
    assert (found["output"][..., 9:, :] == 0).all()


@pytest.mark.parametrize(("forget_bias", "steps"), [(3, 100), (5, 300)])
def test_a_long_memory(forget_bias, steps):
    case = Case(steps=steps, batch=1, hidden_channels=16, map_size=(12, 12), h_0=False, c_0=False)
    operands, options = make_call(case, "cpu")
    operands.bias.data.zero_()[16:32] = forget_bias
    compare(operands, options, {"h_n": torch.randn(operands.state_shape(options))})
