"""Tensors whose memory does not simply hold their values, as operands and as gradients."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd.functional import jacobian
from torch.testing._internal.two_tensor import TwoTensor

import fastconvlstm
from fastconvlstm.functional import conv2d, conv_lstm, tree_crf_marginals
from tests.agreement import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::fastconvlstm.SlowPathWarning")
SIZE = 48


def weights(like, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(like.device) / 3


def run_layer(values):
    both = weights(values, 8, 4, 3, 3)
    return conv_lstm(values.view(2, 1, 2, 3, 4), both[:, :2], both[:, 2:])[0]


def run_crf(values):
    return tree_crf_marginals(values.view(3, 4, 4), weights(values, 4, 4), [-1, 0, 0, 1])


def run_convolution(values):
    return conv2d(values.view(2, 2, 3, 4), weights(values, 2, 2, 3, 3), padding=1)


@pytest.fixture(
    params=[
        ("cpu", run_layer),
        ("cpu", run_crf),
        ("cpu", run_convolution),
        ("triton", run_layer),
        ("triton", run_crf),
    ],
    ids=lambda pair: f"{pair[0]}-{pair[1].__name__}",
)
def run(request):
    """A function from SIZE values on the CPU to as many, through one op on one back end."""
    name, function = request.param
    if name == "triton":
        pytest.importorskip("triton")
    device = "cuda" if name == "triton" and torch.cuda.is_available() else "cpu"
    with fastconvlstm.backend(name):
        yield lambda values: function(values.to(device)).cpu()


def lazily_negated(values):
    return torch._neg_view(-values), values


def misaligned(values):
    memory = bytearray(1) + values.numpy().tobytes()
    return torch.frombuffer(memory, dtype=values.dtype, offset=1), values


def zero_without_memory(values):
    """Sliced, so that its address is not even null."""
    return torch._efficientzerotensor(2 * SIZE)[SIZE:], torch.zeros(SIZE)


def left_by_a_transform(values):
    escaped = []
    torch.func.grad(lambda wrapped: escaped.append(wrapped) or wrapped.sum())(values)
    return escaped[0].detach(), values


DISGUISES = [lazily_negated, misaligned, zero_without_memory, left_by_a_transform]


@pytest.mark.parametrize("disguise", DISGUISES)
def test_an_operand_gives_its_values_however_it_is_stored(run, disguise):
    disguised, values = disguise(torch.randn(SIZE))
    assert_same(run(disguised), run(values), 1e-6)


@pytest.mark.parametrize("disguise", DISGUISES)
def test_a_gradient_gives_its_values_however_it_is_stored(run, disguise):
    values = torch.randn(SIZE, requires_grad=True)
    output = run(values)
    got, expected = (
        torch.autograd.grad(output, values, gradient.view_as(output), retain_graph=True)
        for gradient in disguise(torch.randn(SIZE))
    )
    assert_same(got, expected, 1e-6)


def penalty_on_an_l1_loss(run, values):
    """The derivative of the loss's sign is a ZeroTensor, which the concatenation slices."""
    output = torch.cat([run(values), run(2 * values)])
    loss = F.l1_loss(output, torch.full_like(output, 0.1))
    (gradient,) = torch.autograd.grad(loss, values, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), values, materialize_grads=True)


def batched_gradients(run, values):
    return jacobian(lambda values: run(values).flatten()[:3], values, vectorize=True)


@pytest.mark.parametrize("derive", [penalty_on_an_l1_loss, batched_gradients])
def test_derivatives_that_make_unusual_gradients(run, derive):
    values = torch.randn(SIZE, requires_grad=True)
    with fastconvlstm.backend("reference"):
        expected = derive(run, values)
    assert_same(derive(run, values), expected)


def test_a_wrapper_subclass_is_served_part_by_part(run):
    parts = torch.randn(SIZE), torch.randn(SIZE)
    output = run(TwoTensor(*parts))
    assert_same((output.a, output.b), [run(part) for part in parts])


def test_inference_mode_overrules_enable_grad(run):
    values = torch.randn(SIZE, requires_grad=True)
    with torch.inference_mode(), torch.enable_grad():
        output = run(values)
    assert not output.requires_grad
    assert_same(output, run(values))


def test_a_call_leaves_the_storage_resizable(run):
    values = torch.randn(SIZE)
    run(values)
    assert values.untyped_storage().resizable()


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
@pytest.mark.parametrize("offset", [0, 16])
@pytest.mark.parametrize(
    ("call", "shape", "name"),
    [
        (
            lambda freed: conv_lstm(torch.ones(1, 1, 1, 4), freed, torch.ones(4, 1, 3)),
            (4, 1, 3),
            "weight_ih",
        ),
        (lambda freed: tree_crf_marginals(freed, torch.eye(3), None), (1, 4, 3), "emissions"),
        (lambda freed: conv2d(torch.ones(1, 1, 4, 4), freed), (1, 1, 4, 3), "weight"),
    ],
)
def test_a_tensor_whose_storage_was_freed_is_refused(call, shape, name, offset, backend):
    freed = torch.ones(offset + 12)[offset:].view(shape)
    freed.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=f"{name}: expected a tensor with memory"):
        call(freed)
