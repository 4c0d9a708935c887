import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import fastconvlstm
from fastconvlstm import explain, optimize
from tests.agreement import assert_same, with_gradients


@pytest.fixture(autouse=True)
def _forced():
    """These models are small, so the cost model might leave them to torch."""
    with fastconvlstm.backend("cpu"):
        yield


class Causal(nn.Conv1d):
    def forward(self, input):
        return super().forward(F.pad(input, (self.kernel_size[0] - 1, 0)))


class Standardized(nn.Conv2d):
    def forward(self, input):
        return F.conv2d(input, self.weight / self.weight.std(), self.bias, padding=1)


class Forecaster(nn.Module):
    """A hand-written ConvGRU."""

    def __init__(self):
        super().__init__()
        self.gates, self.candidate = nn.Conv2d(9, 16, 3, padding=1), nn.Conv2d(9, 8, 3, padding=1)
        self.norm, self.head = nn.GroupNorm(2, 16), nn.Conv2d(8, 1, 1)

    def forward(self, frames):
        state = frames.new_zeros(frames.shape[1], 8, frames.shape[3], frames.shape[4])
        for frame in frames.unbind():
            reset, update = (
                self.norm(self.gates(torch.cat([frame, state], 1))).sigmoid().chunk(2, 1)
            )
            candidate = self.candidate(torch.cat([frame, reset * state], 1)).tanh()
            state = torch.lerp(candidate, state, update)
        return self.head(state)


class RewritesItsWeights(nn.Conv2d):
    def forward(self, input):
        with torch.no_grad():
            self.bias.clamp_(-0.1, 0.1)
        self.weight.data.neg_()
        return super().forward(input)


def padded_on_the_left():
    convolution = nn.Conv2d(4, 4, 3, padding=1, padding_mode="replicate")
    convolution._reversed_padding_repeated_twice = (2, 0, 2, 0)
    return stack(convolution)


def stack(*modules):
    return nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.Tanh(), *modules)


def tied():
    model = stack(nn.Conv2d(4, 4, 3, padding=1))
    model[2].weight = model[0].weight
    return model.append(model[0])


def hooked():
    model = stack()
    model[0].register_forward_hook(lambda module, inputs, output: output * 2)
    model.register_forward_pre_hook(lambda module, inputs: inputs[0] + 1)
    return model


def kernel_calls(routes):
    return sum(route[1:3] == ("forward", "cpu") for route in routes)


@pytest.mark.parametrize(
    ("build", "calls"),
    [
        (tied, 3),
        (hooked, 1),
        (padded_on_the_left, 1),
        (lambda: stack(*[RewritesItsWeights(4, 4, 3, padding=1)] * 4), 5),
        (lambda: nn.Conv2d(4, 4, 3), 1),
        (lambda: stack().to(memory_format=torch.channels_last), 1),
        (lambda: stack(nn.Flatten(2), Causal(4, 4, 3)), 2),
        (lambda: stack(Standardized(4, 4, 3)), 1),
        (lambda: stack(parametrizations.weight_norm(nn.Conv2d(4, 4, 3))), 2),
        (lambda: stack(nn.Flatten(2), parametrizations.spectral_norm(Causal(4, 4, 3))).eval(), 2),
        (lambda: stack(prune.random_unstructured(nn.Conv2d(4, 4, 3), "weight", 0.5)), 2),
        (lambda: torch.fx.symbolic_trace(stack()), 1),
    ],
)
def test_a_model_keeps_its_parameters_and_results(build, calls):
    model, x = build(), torch.randn(2, 4, 8, 8)
    expected, state = with_gradients(model(x), model), model.state_dict(keep_vars=True)
    assert optimize(model) is model
    kinds = [type(module) for module in model.modules()]
    assert [type(module) for module in optimize(model).modules()] == kinds
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(state)
    assert all(after[name] is state[name] for name in state)
    with explain() as routes:
        assert_same(with_gradients(model(x), model), expected)
    assert kernel_calls(routes) == calls


def test_the_report_says_what_was_replaced_and_left():
    left = nn.Conv2d(4, 4, 3, groups=2), nn.ConvTranspose3d(4, 4, 3), nn.LazyConv2d(4, 3)
    with explain() as routes:
        optimize(stack(Causal(4, 4, 3), *left, nn.Conv1d(4, 4, 1)))
    assert [(route.op, route.algorithm, route.fallback) for route in routes] == [
        ("conv2d", "replaced Conv2d", None),
        ("conv1d", "replaced Causal", "its own forward gains only if it calls Conv1d's"),
        ("conv2d", "left Conv2d", "it has groups"),
        ("conv3d", "left ConvTranspose3d", "it is transposed"),
        ("conv2d", "left LazyConv2d", "it is lazy: run the model once first"),
        ("conv1d", "left Conv1d", "torch is as fast with a kernel of size 1"),
    ]
    assert [type(module) for module in left] == [nn.Conv2d, nn.ConvTranspose3d, nn.LazyConv2d]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_optimized_and_has_its_own_weights(clone):
    model, x = optimize(stack(nn.Flatten(2), Causal(4, 4, 3))), torch.randn(2, 4, 8, 8)
    expected, other = model(x), clone(model)
    nn.init.zeros_(model[0].weight)
    with explain() as routes:
        assert_same(other(x), expected)
    assert kernel_calls(routes) == 2
    assert type(other) is type(model)


def test_a_parametrisation_can_be_removed_and_an_earlier_copy_is_untouched():
    module = parametrizations.weight_norm(nn.Conv2d(4, 4, 3))
    earlier, x = copy.deepcopy(module), torch.randn(2, 4, 8, 8)
    assert not isinstance(earlier, type(optimize(module)))
    parametrize.remove_parametrizations(module, "weight")
    assert type(module) is fastconvlstm.Conv2d
    assert_same(module(x), earlier(x))


def test_a_model_trains_to_the_same_loss():
    frames, plain = torch.rand(4, 3, 1, 12, 12), Forecaster()
    target, curves = frames.mean(0).roll(1, -1), []
    for model in (plain, optimize(copy.deepcopy(plain))):
        optimizer, losses = torch.optim.Adam(model.parameters(), 0.01, fused=True), []
        for _ in range(30):
            optimizer.zero_grad()
            losses.append(F.mse_loss(model(frames), target))
            losses[-1].backward()
            optimizer.step()
        curves.append(torch.stack(losses))
    assert curves[0][-1] < 0.5 * curves[0][0]
    torch.testing.assert_close(*curves, rtol=1e-3, atol=0)


def test_a_compiled_model_keeps_the_kernels():
    model, frames = Forecaster(), torch.rand(2, 2, 1, 8, 8)
    expected = with_gradients(model(frames), model)
    compiled = torch.compile(optimize(model), backend="aot_eager", fullgraph=True)
    with explain() as routes:
        assert_same(with_gradients(compiled(frames), model), expected)
    assert kernel_calls(routes) == 4


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "capture",
    [
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: torch.export.export(model, (x,), strict=True).module(),
        pytest.param(lambda model, x: torch.jit.trace(model, x), marks=pytest.mark.torchscript),
        pytest.param(lambda model, x: torch.jit.script(model), marks=pytest.mark.torchscript),
        lambda model, x: torch.fx.symbolic_trace(model),
    ],
    ids=["export", "strict export", "trace", "script", "fx"],
)
def test_an_exported_model_needs_only_torch(capture):
    model, x = (
        optimize(stack(nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"))),
        torch.randn(2, 4, 8, 8),
    )
    captured = capture(model, x)
    with explain() as routes:
        output = captured(x)
    assert routes == []
    assert_same(output, model(x))


def test_a_graph_module_can_still_be_recompiled_and_copied():
    model, x = torch.fx.symbolic_trace(stack()), torch.randn(2, 4, 8, 8)
    expected = model(x)
    optimize(model).recompile()
    assert_same([model(x), copy.deepcopy(model)(x)], [expected, expected])


@pytest.mark.parametrize("padding_mode", ["zeros", "circular"])
@pytest.mark.parametrize(
    "draw",
    [
        lambda: torch.randn(8, 8, 4).permute(2, 0, 1)[None],
        lambda: torch.randn(8, 8, 4).permute(2, 0, 1),
        lambda: torch.randn(2, 8, 8, 4).transpose(1, 3),
        lambda: torch.randn(2, 8, 8, 4).permute(0, 3, 1, 2),
    ],
)
def test_the_output_has_torchs_layout(draw, padding_mode):
    model, x = nn.Conv2d(4, 4, 3, padding=1, padding_mode=padding_mode), draw()
    expected = model(x).is_contiguous()
    assert optimize(model)(x).is_contiguous() == expected


def test_onnx():
    onnxruntime = pytest.importorskip("onnxruntime")
    model, x = optimize(Forecaster()).eval(), torch.rand(2, 2, 1, 8, 8)
    exported = torch.onnx.export(model, (x,), verbose=False).model_proto.SerializeToString()
    (output,) = onnxruntime.InferenceSession(exported).run(None, {"frames": x.numpy()})
    assert_same(torch.from_numpy(output), model(x))


def test_what_is_not_a_module_is_named():
    with pytest.raises(TypeError, match=r"model: expected an nn\.Module"):
        optimize(Forecaster)
