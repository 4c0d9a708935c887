"""Higher derivatives, torch.func, checkpointing and parametrisations."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import fastconvlstm
from fastconvlstm import ConvLSTM, ConvLSTMCell
from tests.agreement import assert_same, random_loss, with_gradients

pytestmark = pytest.mark.filterwarnings("ignore::fastconvlstm.SlowPathWarning")


@pytest.fixture(
    params=[
        {"peephole": True},
        {"dilation": 2},
        {"stride": 2, "recompute": True, "batch_first": True},
    ]
)
def layer(request):
    return ConvLSTM(3, 5, **request.param)


@pytest.fixture
def frames():
    return torch.randn(5, 5, 3, 4, 3, requires_grad=True)


def assert_same_as_the_reference(compute):
    with fastconvlstm.backend("reference"):
        expected = compute()
    assert_same(compute(), expected)


def test_a_gradient_penalty(layer, frames):
    def penalise():
        loss = random_loss(layer(frames, layer(frames)[1]))
        (slope,) = torch.autograd.grad(loss, frames, create_graph=True)
        return with_gradients(loss + slope.square().sum(), frames, layer)

    assert_same_as_the_reference(penalise)


def test_second_derivatives_match_finite_differences():
    cell = ConvLSTMCell(2, 2, peephole=True, dtype=torch.float64)
    frame = torch.randn(1, 2, 3, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: cell(x, cell(x, (x, x))), frame, fast_mode=True)


def test_per_sample_gradients(layer, frames):
    def loss(parameters, sample):
        return func.functional_call(layer, parameters, sample)[0].square().sum()

    parameters = dict(layer.named_parameters())
    found = func.vmap(func.grad(loss), (None, 0))(parameters, frames)
    for index, sample in enumerate(frames):
        expected = torch.autograd.grad(loss(parameters, sample), list(parameters.values()))
        assert_same([each[index] for each in found.values()], expected)


def test_vmap_over_an_ensemble_and_over_lengths(frames):
    layers, lengths = [ConvLSTM(3, 5) for _ in range(2)], torch.randint(6, (2, 5))

    def run(parameters, lengths):
        return func.functional_call(layers[0], parameters, frames, {"lengths": lengths})[0]

    expected = [layer(frames, lengths=each)[0] for layer, each in zip(layers, lengths, strict=True)]
    assert_same(func.vmap(run)(func.stack_module_state(layers)[0], lengths), torch.stack(expected))


def test_forward_mode_agrees_with_backward_mode(layer, frames):
    direction = torch.randn_like(frames)
    (gradient,) = torch.autograd.grad(random_loss(layer(frames)), frames)
    with forward_ad.dual_level():
        loss = random_loss(layer(forward_ad.make_dual(frames, direction)))
        slope = forward_ad.unpack_dual(loss).tangent
    _, by_transform = func.jvp(lambda x: random_loss(layer(x)), (frames,), (direction,))
    assert_same([slope, by_transform], [(gradient * direction).sum()] * 2)


@pytest.mark.parametrize("options", [{}, {"stride": 2}])
def test_batches_of_incoming_gradients(frames, options):
    output = ConvLSTM(3, 5, **options)(frames)[0]
    incoming = torch.randn(2, *output.shape)

    def pull_back(gradient, **options):
        return torch.autograd.grad(output, frames, gradient, retain_graph=True, **options)[0]

    expected = torch.stack([pull_back(gradient) for gradient in incoming])
    assert_same(pull_back(incoming, is_grads_batched=True), expected)
    assert_same(func.vmap(pull_back)(incoming), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(layer, frames, reentrant):
    _, expected = with_gradients(layer(frames)[0], frames, layer)
    random_loss(checkpoint(lambda x: layer(x)[0], frames, use_reentrant=reentrant)).backward()
    assert_same([each.grad for each in (frames, *layer.parameters())], expected)


def test_hooks_may_move_the_saved_tensors(layer, frames):
    def restride(tensor):
        return torch.stack([tensor.detach()] * 2, -1)[..., 0]

    with torch.autograd.graph.saved_tensors_hooks(restride, lambda tensor: tensor):
        results = layer(frames)
    assert_same(
        with_gradients(results, frames, layer), with_gradients(layer(frames), frames, layer)
    )


@pytest.mark.parametrize(
    "parametrise",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        parametrizations.orthogonal,
        lambda layer, name: prune.l1_unstructured(layer, name, 0.5),
    ],
)
def test_parametrised_weights(frames, parametrise):
    def train():
        torch.manual_seed(1)
        layer = ConvLSTM(3, 5)
        parametrise(layer, "weight_hh_l0")
        random_loss(layer(frames)).backward()
        assert all(parameter.grad.any() for parameter in layer.parameters())
        torch.optim.SGD(layer.parameters(), 0.01).step()
        return with_gradients(layer(frames), layer)

    assert_same_as_the_reference(train)


@pytest.mark.parametrize("changed", ["input", "weight_ih_l0", "weight_hh_l0"])
def test_a_change_between_the_passes_is_an_error(layer, frames, changed):
    loss = random_loss(layer(frames))
    (frames if changed == "input" else getattr(layer, changed)).detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_gradient_penalty_on_an_l1_loss(frames):
    """Its second derivative sends torch's ZeroTensor, which has no memory, into the layer."""
    layer = ConvLSTM(3, 5, bidirectional=True)

    def penalise():
        loss = layer(frames)[0].abs().mean()
        (slope,) = torch.autograd.grad(loss, frames, create_graph=True)
        return with_gradients(slope.square().sum(), frames, layer)

    assert_same_as_the_reference(penalise)


def test_inference_mode(layer, frames):
    with torch.inference_mode():
        results = layer(frames, layer(frames)[1])
    assert_same(with_gradients(layer(frames, layer(frames)[1]), layer)[0], results)


def test_a_module_made_on_the_meta_device(frames):
    with torch.device("meta"):
        layer = ConvLSTM(3, 5, 3, 2, stride=2, bidirectional=True)
        output, _ = layer(frames.to("meta"), lengths=[5, 4, 3, 2, 1])
    assert (output.shape, output.device.type) == ((5, 5, 10, 2, 2), "meta")
    layer.to_empty(device="cpu").reset_parameters()
    assert layer.bias_l1_reverse.sum() == 5
    assert_same_as_the_reference(lambda: layer(frames))
