import math
import re

import pytest
import torch

from fastconvlstm.compat import CRF
from tests.agreement import assert_same, with_gradients

torchcrf = pytest.importorskip("torchcrf")
pytestmark = pytest.mark.filterwarnings("ignore:where received a uint8")


def both(batch_first=False):
    original, ours = torchcrf.CRF(4, batch_first), CRF(4, batch_first)
    for parameter in original.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(original.state_dict())
    return ours, original


def test_a_seed_gives_the_same_module():
    modules = []
    for kind in (CRF, torchcrf.CRF):
        torch.manual_seed(1)
        modules.append(kind(3))
    torch.testing.assert_close(*(module.state_dict() for module in modules))
    assert repr(modules[0]) == repr(modules[1])


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("mask_dtype", [None, torch.bool, torch.uint8])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean", "token_mean"])
def test_matches_pytorch_crf(batch_first, mask_dtype, reduction):
    emissions, tags = torch.randn(6, 3, 4, requires_grad=True), torch.randint(4, (6, 3))
    mask = mask_dtype and (torch.arange(6)[:, None] < torch.tensor([6, 1, 4])).to(mask_dtype)
    inputs = [
        x if x is None or not batch_first else x.transpose(0, 1) for x in (emissions, tags, mask)
    ]
    ours, original = both(batch_first)
    before = emissions.clone()
    assert_same(
        *(with_gradients(crf(*inputs, reduction), crf, emissions) for crf in (ours, original))
    )
    assert ours.decode(inputs[0], inputs[2]) == original.decode(inputs[0], inputs[2])
    assert emissions.equal(before)


def test_ties_break_as_in_pytorch_crf():
    modules = both()
    for crf in modules:
        for parameter in crf.parameters():
            parameter.data.round_()
    emissions = torch.randint(2, (7, 50, 4)).float()
    assert modules[0].decode(emissions) == modules[1].decode(emissions)


@pytest.mark.parametrize("live", [[1, 0, 0, 1, 1], [0, 0, 1, 1, 1], [0, 1, 0, 1, 0]])
def test_holes_and_left_padding_give_the_packed_chain(live, device):
    ours, original = (crf.to(device) for crf in both())
    mask = torch.tensor(live, device=device).bool()[:, None]
    emissions = torch.randn(5, 1, 4, device=device).masked_fill(~mask[..., None], math.nan)
    tags = torch.randint(4, (5, 1), device=device).masked_fill(~mask, -100)
    packed = emissions.requires_grad_()[mask][:, None], tags[mask][:, None]
    likelihood = ours(emissions, tags, mask)
    assert likelihood <= 0
    expected = with_gradients(original(*packed), original, emissions)
    assert_same(with_gradients(likelihood, ours, emissions), expected)
    assert ours.decode(emissions, mask) == original.decode(packed[0])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.int64])
def test_emissions_are_promoted_as_in_pytorch_crf(dtype):
    emissions, tags = (3 * torch.randn(6, 3, 4)).to(dtype), torch.randint(4, (6, 3)).int()
    ours, original = both()
    torch.testing.assert_close(ours(emissions, tags), original(emissions, tags))
    assert ours.decode(emissions) == original.decode(emissions)


@pytest.mark.parametrize("batch_first", [False, True])
def test_one_graph_serves_masked_chains_of_every_length(batch_first):
    def inputs(*shape):
        return (
            torch.randn(*shape, 4),
            torch.randint(4, shape),
            torch.rand(shape) < 0.7,
            "token_mean",
        )

    crf, _ = both(batch_first)
    sizes = {0: torch.export.Dim("first"), 1: torch.export.Dim("second")}
    exported = torch.export.export(crf, inputs(5, 3), dynamic_shapes=(*[sizes] * 3, None)).module()
    torch.compiler.reset()
    compiled, decode = (
        torch.compile(each, fullgraph=True, dynamic=True, backend="aot_eager")
        for each in (crf, crf.decode_padded)
    )
    with torch._dynamo.config.patch(error_on_recompile=True):
        for shape in ((6, 3), (9, 5), (2, 17)):
            emissions, _, mask, _ = arguments = inputs(*shape)
            for other in (compiled, exported):
                assert_same(*(with_gradients(each(*arguments), crf) for each in (other, crf)))
            assert decode(emissions, mask).equal(crf.decode_padded(emissions, mask))


def test_an_empty_chain_is_certain_and_has_no_tags():
    crf, mask = CRF(4), torch.zeros(3, 1, dtype=torch.bool)
    emissions, tags = torch.randn(3, 1, 4), torch.zeros(3, 1, dtype=torch.int64)
    for steps in (3, 0):
        assert crf(emissions[:steps], tags[:steps], mask[:steps], "token_mean") == 0
        assert crf.decode(emissions[:steps], mask[:steps]) == [[]]


def test_hard_constraints_give_finite_gradients():
    crf = CRF(4)
    for scores in (crf.transitions.data.T, crf.start_transitions.data, crf.end_transitions.data):
        scores[3] = -math.inf
    emissions = torch.randn(5, 2, 4) + torch.tensor([0, 0, 0, 50])
    crf(emissions, torch.randint(3, (5, 2))).backward()
    assert all(parameter.grad.isfinite().all() for parameter in crf.parameters())
    assert all(3 not in chain for chain in crf.decode(emissions))


@pytest.mark.parametrize(
    "call",
    [
        lambda kind: kind(0),
        lambda kind: kind(4).decode(torch.zeros(3, 4)),
        lambda kind: kind(4).decode(torch.zeros(3, 2, 5)),
        lambda kind: kind(4).decode(torch.zeros(3, 2, 4), torch.ones(2, 3).bool()),
        lambda kind: kind(4)(torch.zeros(3, 2, 4), torch.zeros(2, 3).long()),
        lambda kind: kind(4)(torch.zeros(3, 2, 4), torch.zeros(3, 2).long(), reduction="max"),
    ],
)
def test_errors_are_those_of_pytorch_crf(call):
    with pytest.raises(ValueError) as original:  # noqa: PT011
        call(torchcrf.CRF)
    with pytest.raises(ValueError, match=re.escape(str(original.value))):
        call(CRF)
