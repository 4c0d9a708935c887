"""The convolution functions against torch's, and the choice between the two."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import fastconvlstm
from fastconvlstm import explain
from fastconvlstm.functional import conv2d
from fastconvlstm.ops.conv import cpu
from fastconvlstm.ops.conv.reference import PADDING_MODES
from tests.agreement import assert_same, with_gradients

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@pytest.fixture
def forced():
    with fastconvlstm.backend("cpu"):
        yield


def operands(channels=4, size=9):
    shapes = (2, channels, size, size), (channels, channels, 3, 3), (channels,)
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def backends_of(routes):
    return [route.backend for route in routes]


def channels_last(tensor):
    return tensor.movedim(1, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 1)


def random_arguments(draw):
    axes = draw.choice([1, 2, 2, 2, 3])

    def per_axis(*choices):
        return tuple(draw.choice(choices) for _ in range(axes))

    arguments = {
        "in_channels": draw.choice([1, 3, 8, 19, 40]),
        "out_channels": draw.choice([1, 5, 16, 35]),
        "kernel_size": draw.choice([3, 3, 5, 1, per_axis(1, 2, 3, 4)]),
        "padding": draw.choice(["same", "valid", 1, per_axis(0, 1, 2, 4)]),
        "dilation": draw.choice([1, 1, per_axis(1, 2)]),
        "bias": draw.random() < 0.7,
        "padding_mode": draw.choice(("zeros", "zeros", *PADDING_MODES)),
    }
    if arguments["padding"] != "same":
        arguments["stride"] = draw.choice([1, 1, 2, per_axis(1, 2, 3)])
    return axes, arguments, per_axis(*range(9, 12 if axes == 3 else 24))


@pytest.mark.parametrize("seed", range(80))
def test_random_modules_and_functions_match_torchs(seed, forced):
    draw = random.Random(seed)
    axes, arguments, map_size = random_arguments(draw)
    ours = getattr(fastconvlstm, f"Conv{axes}d")(**arguments)
    theirs = getattr(nn, f"Conv{axes}d")(**arguments, dtype=torch.float64)
    theirs.load_state_dict(ours.state_dict())
    x = torch.randn(draw.choice([1, 3]), ours.in_channels, *map_size)
    lay_out = draw.choice(
        [torch.clone, channels_last, lambda x: x.mT.contiguous().mT, lambda x: x[0]]
    )
    x = lay_out(x).requires_grad_()
    with explain() as routes:
        got = with_gradients(ours(x), x, ours)
    assert backends_of(routes) == ["cpu", "cpu"]
    assert_same(got, with_gradients(theirs(x.double()), x, theirs))
    function = getattr(fastconvlstm.functional, f"conv{axes}d")
    geometry = list(ours.stride), ours.padding, ours.dilation
    for backend in ("cpu", "reference"):
        with fastconvlstm.backend(backend), explain() as routes, torch.no_grad():
            output = function(x, ours.weight, ours.bias, *geometry, padding_mode=ours.padding_mode)
        assert backends_of(routes) == ["cpu" if backend == "cpu" else "torch"]
        assert_same(output, got[0])


@pytest.mark.parametrize("lay_out_weight", [torch.clone, channels_last])
@pytest.mark.parametrize("lay_out_input", [torch.clone, channels_last])
@pytest.mark.parametrize(("channels", "kernel"), [(4, 3), (4, 1), (1, 3)])
def test_the_output_has_torchs_layout(channels, kernel, lay_out_input, lay_out_weight, forced):
    x = lay_out_input(torch.randn(2, channels, 6, 7))
    weight = lay_out_weight(torch.randn(8, channels, kernel, kernel))
    assert_close(conv2d(x, weight), F.conv2d(x, weight), check_stride=True, atol=1e-4, rtol=0)


@pytest.mark.parametrize("wanted", range(3))
def test_one_gradient_alone(wanted, forced):
    tensors = [each.requires_grad_(at == wanted) for at, each in enumerate(operands())]
    got, expected = (with_gradients(f(*tensors), tensors[wanted]) for f in (conv2d, F.conv2d))
    assert_same(got, expected)


def test_an_empty_batch_gives_zero_gradients(forced):
    x, weight, bias = operands()
    got, expected = (
        with_gradients(f(x[:0], weight, bias), weight, bias) for f in (conv2d, F.conv2d)
    )
    assert_close(got, expected)


def test_second_derivatives(forced):
    tensors = operands()

    def penalty(convolve):
        loss = convolve(*tensors, padding=1).tanh().sum()
        return with_gradients(torch.autograd.grad(loss, tensors, create_graph=True), tensors)

    assert_same(penalty(conv2d), penalty(F.conv2d))


def test_a_padded_input_may_change_afterwards_as_in_torch(forced):
    def residual(module):
        y = x * 1
        y += module(y).relu_()
        return with_gradients(y, x, module)

    x, module = operands()[0], nn.Conv2d(4, 4, 3, padding=1, padding_mode="circular")
    expected = residual(module)
    assert_same(residual(fastconvlstm.optimize(module)), expected)


def test_the_cost_model_sends_a_large_call_to_the_kernels():
    with explain() as routes:
        conv2d(*operands(64, 32), padding=1).sum().backward()
    assert backends_of(routes) == ["cpu", "cpu"]


def test_a_module_that_left_one_call_to_torch_still_chooses_for_others(monkeypatch):
    calls, kernels = [], cpu.forward
    monkeypatch.setattr(cpu, "forward", lambda *call: calls.append(kernels(*call)))
    module, large = fastconvlstm.Conv2d(64, 64, 3, padding=1), torch.randn(2, 64, 32, 32)
    for _ in range(2):
        with torch.autocast("cpu"):
            module(large[:1, :, :2, :2].contiguous())
        assert_same(module.double()(large.double()), module.float()(large))
    with FlopCounterMode(display=False):
        module(large)
    module(large)
    assert len(calls) == 3


def test_a_wrong_call_does_not_keep_a_module_on_torch():
    module, x = fastconvlstm.Conv2d(64, 64, 3, padding=1).double(), torch.randn(2, 64, 32, 32)
    with pytest.raises(RuntimeError, match="type"):
        module(x)
    assert module.float()(x).grad_fn.name() == "ConvBackward"


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.torchscript
def test_a_module_that_remembers_its_choices_can_be_scripted():
    module, x = fastconvlstm.Conv2d(2, 2, 1), torch.randn(1, 2, 5, 5)
    expected = module(x)
    assert_same(torch.jit.script(module)(x), expected)


def test_a_module_that_remembers_its_choices_can_be_saved(tmp_path):
    module, x = fastconvlstm.Conv2d(2, 2, 1), torch.randn(1, 2, 5, 5)
    expected = module(x)
    torch.save(module, tmp_path / "module.pt")
    with torch.serialization.safe_globals([fastconvlstm.Conv2d]):
        loaded = torch.load(tmp_path / "module.pt", weights_only=True)
    assert_same(loaded(x), expected)


def under(scope):
    def call(convolve, *tensors):
        with scope():
            return convolve(*tensors)

    return call


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda f, x, weight, bias: f(x, weight[:, :2], bias, groups=2), "groups"),
        (lambda f, *tensors: f(*(each.double() for each in tensors)), "float32"),
        (lambda f, *tensors: f(*(each.to("meta") for each in tensors)), "CPU"),
        (under(lambda: torch.autocast("cpu")), "autocast"),
        (under(lambda: FlopCounterMode(display=False)), "mode"),
        (lambda f, x, *others: torch.vmap(lambda one: f(one, *others))(x), "torch.func"),
    ],
)
def test_torch_computes_what_the_kernels_cannot(call, reason, forced):
    tensors = operands()
    with explain() as routes:
        assert_close(call(conv2d, *tensors), call(F.conv2d, *tensors), rtol=0, atol=0)
    assert backends_of(routes) == ["torch"]
    assert reason in routes[0].fallback


@pytest.mark.parametrize(
    "call",
    [
        lambda f, x, weight, bias: f(x[:, :3], weight),
        lambda f, x, weight, bias: f(x[..., :2], weight),
        lambda f, x, weight, bias: f(x, weight, bias[:3]),
        lambda f, x, weight, bias: f(x, weight[0]),
        lambda f, x, weight, bias: f(x.double(), weight),
        lambda f, x, weight, bias: f(x.tolist(), weight),
        lambda f, x, weight, bias: f(x, weight, stride=0),
        lambda f, x, weight, bias: f(x, weight, stride=(1, 1, 1)),
        lambda f, x, weight, bias: f(x, weight, padding=-1),
        lambda f, x, weight, bias: f(x, weight, padding="full"),
        lambda f, x, weight, bias: f(x, weight, padding="same", stride=2),
    ],
)
def test_wrong_arguments_get_torchs_error(call, forced):
    with pytest.raises((RuntimeError, TypeError)) as expected:
        call(F.conv2d, *operands())
    with pytest.raises(expected.type):
        call(conv2d, *operands())


def test_a_wrong_padding_mode_is_named():
    with pytest.raises(ValueError, match="padding_mode: expected one of"):
        conv2d(*operands(), padding_mode="mirror")


def test_opcheck():
    call = (*operands(), "cpu", [1, 2], [1, 1], [1, 0], [2, 1], "reflect", True, "")
    torch.library.opcheck(torch.ops.fastconvlstm.conv.default, call, atol=1e-4, rtol=1e-4)


def test_a_compiled_graph_chooses_by_its_example_and_serves_other_sizes():
    def both(convolve, x):
        return convolve(x, weight, bias, padding=1), convolve(x[:, :1], weight[:1, :1, :1, :1])

    (_, weight, bias), graphs = operands(64), []

    def count(graph, examples):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, examples)

    compiled = torch.compile(both, backend=count, fullgraph=True, dynamic=True)
    for size in (32, 21):
        x = operands(64, size)[0]
        with explain() as routes:
            got = with_gradients(compiled(conv2d, x), x, weight, bias)
        assert_same(got, with_gradients(both(F.conv2d, x), x, weight, bias))
        assert backends_of(routes).count("cpu") >= 2
    assert len(graphs) == 1
