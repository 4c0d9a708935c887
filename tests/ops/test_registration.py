"""The registration layer's services, on an op small enough to try them all quickly."""

import io

import pytest
import torch
from torch._dynamo.utils import counters
from torch.autograd import forward_ad
from torch.autograd.functional import hessian, jacobian
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fastconvlstm
from fastconvlstm.ops import schema
from tests.agreement import with_gradients
from tests.ops.toy import plain, toy

pytestmark = pytest.mark.filterwarnings("ignore::fastconvlstm.SlowPathWarning")
OPS = torch.ops.fastconvlstm


class Toy(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(5))

    def forward(self, input):
        return toy(input, self.weight)


@pytest.fixture
def pair():
    return torch.randn(5, requires_grad=True), torch.randn(5, requires_grad=True)


def assert_matches_plain(function, pair):
    assert_close(with_gradients(function(*pair), pair), with_gradients(plain(*pair), pair))


def test_opcheck(pair):
    torch.library.opcheck(OPS.toy.default, (*pair, None, "cpu", [1, 2], ""))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda function: function,
        lambda function: torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True),
        lambda function: lambda *pair: checkpoint(function, *pair, use_reentrant=False),
    ],
    ids=["direct", "compiled", "checkpointed"],
)
def test_the_kernels_give_results_and_gradients(wrap, pair):
    with fastconvlstm.explain() as routes:
        assert_matches_plain(wrap(toy), pair)
    assert {route[1:3] for route in routes} == {("forward", "cpu"), ("backward", "cpu")}


@pytest.mark.parametrize(
    "derive",
    [
        lambda function, x: jacobian(function, x, vectorize=True),
        lambda function, x: hessian(lambda x: function(x).sum(), x, vectorize=True),
        lambda function, x: torch.func.jacrev(function)(x),
        lambda function, x: torch.func.jacfwd(function)(x),
        lambda function, x: torch.vmap(function)(torch.stack([x, 2 * x])),
        lambda function, x: tangent_of(function, x),
    ],
    ids=["jacobian", "hessian", "jacrev", "jacfwd", "vmap", "forward_ad"],
)
@pytest.mark.parametrize("exported", [False, True])
def test_transforms_fall_back_on_the_reference(derive, exported):
    module, x = Toy(), torch.randn(5)
    expected = derive(lambda x: plain(x, module.weight), x)
    if exported:
        module = torch.export.export(module, (x,)).module()
    assert_close(derive(module, x), expected)


def tangent_of(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


def test_a_fallback_is_recorded_and_told_once(pair):
    with pytest.warns(fastconvlstm.SlowPathWarning, match="toy.*second derivative") as told:  # noqa: PT031
        for _ in range(2):
            with fastconvlstm.explain() as routes:
                torch.autograd.grad(toy(*pair).sum(), pair, create_graph=True)
    assert [warning.filename for warning in told] == [__file__]
    assert routes[1][:3] == ("toy", "backward", "reference")
    assert "second derivative" in routes[1].fallback


def test_a_sparse_gradient_is_taken(pair):
    def gathered(function):
        return function(*pair).gather(0, torch.tensor([1, 3]), sparse_grad=function is toy)

    assert_close(with_gradients(gathered(toy), pair), with_gradients(gathered(plain), pair))


def test_a_subclass_and_a_function_mode_see_the_op(pair):
    seen = []

    class Watcher(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    class Tagged(torch.Tensor):
        pass

    with Watcher():
        assert_matches_plain(toy, pair)
    assert OPS.toy.default in seen
    assert type(toy(pair[0].as_subclass(Tagged), pair[1])) is Tagged


def test_inference_mode(pair):
    with torch.inference_mode(), FlopCounterMode(display=False) as counter:
        assert_close(toy(*pair), plain(*pair))
    assert counter.get_total_flops() == 5


def test_flops_count_only_wanted_gradients(pair):
    with FlopCounterMode(display=False) as counter:
        toy(pair[0].detach(), pair[1]).sum().backward()
    assert counter.get_total_flops() == 5 + 100


def test_the_profiler_names_both_passes_of_a_direct_call(pair):
    with torch.profiler.profile() as profile:
        toy(*pair).sum().backward()
    names = {event.name for event in profile.events() if event.name.startswith("fastconvlstm")}
    assert names == {"fastconvlstm::toy_forward", "fastconvlstm::toy_backward"}


def test_a_program_exported_without_gradients_by_another_version_loads_and_trains(monkeypatch):
    module, x, file = Toy(), torch.randn(5, requires_grad=True), io.BytesIO()
    with monkeypatch.context() as patch, torch.no_grad():
        patch.setattr(schema, "FINGERPRINT", "earlier")
        torch.export.save(torch.export.export(module, (x,)), file)
    loaded = torch.export.load(file).module()
    assert_close(with_gradients(loaded(x), x), with_gradients(plain(x, module.weight), x))


def test_a_cached_graph_is_used_again_only_by_the_same_code(pair, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    options = {"cpp.vec_isa_ok": False, "compile_threads": 1}  # No C++ is compiled here.
    torch.use_deterministic_algorithms(True, warn_only=True)  # As compiling would, in the key.
    hits = []
    for fingerprint in ("earlier", "earlier", "later"):
        monkeypatch.setattr(schema, "FINGERPRINT", fingerprint)
        torch.compiler.reset()
        counters.clear()
        assert_matches_plain(torch.compile(toy, options=options), pair)
        hits.append(counters["aot_autograd"]["autograd_cache_hit"])
    assert hits == [0, 1, 0]


@pytest.mark.parametrize(
    ("slope", "gradient", "wanted", "message"),
    [
        (torch.ones(4), torch.ones(5), [True, True], r"saved_slope: expected shape \(5,\)"),
        (None, torch.ones(5), [True, True], "saved_slope: expected a tensor"),
        (torch.ones(5), torch.ones(6), [True, True], r"grad_output: expected shape \(5,\)"),
        (torch.ones(5), torch.ones(5), [True], "wanted: expected 2 flags, got 1"),
    ],
)
def test_the_backward_op_names_a_wrong_argument(slope, gradient, wanted, message):
    call = torch.ones(5), torch.ones(5), None, "cpu", [1, 2]
    with pytest.raises((TypeError, ValueError), match=message):
        OPS.toy_backward(*call, slope, gradient, None, wanted, "")
