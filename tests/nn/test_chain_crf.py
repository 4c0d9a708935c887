import math

import pytest
import torch

from fastconvlstm import ChainCRF, compat, functional, tag_constraints
from fastconvlstm.ops.crf.problem import Problem
from fastconvlstm.ops.crf.reference.viterbi_scan import decode_chain
from tests.agreement import assert_same, with_gradients

TAGS = ["O", "B-A", "I-A", "E-A", "S-A"]
MASK = torch.tensor([[1, 1, 1, 1, 1, 1], [0, 1, 0, 0, 1, 1], [0, 0, 0, 1, 0, 0]])


def tagger(**options):
    crf = ChainCRF(len(TAGS), **tag_constraints(TAGS, "BIOES"), **options)
    for parameter in crf.parameters():
        torch.nn.init.normal_(parameter)
    return crf


def test_the_state_dict_has_the_scores_and_the_constraints_that_were_given():
    assert list(ChainCRF(3).state_dict()) == ["transitions", "start", "end"]
    assert list(tagger().state_dict())[3:] == ["allowed", "allowed_start", "allowed_end"]


def test_the_methods_are_the_functions_on_its_constrained_scores():
    crf, emissions = tagger(), torch.randn(3, 6, 5)
    transitions = crf.transitions.where(crf.allowed, -math.inf)
    start, end = (
        crf.start.where(crf.allowed_start, -math.inf),
        crf.end.where(crf.allowed_end, -math.inf),
    )
    labels = crf.decode(emissions, mask=MASK)
    calls = {"score": [labels], "topk": [3], "sample": [2]}
    calls |= dict.fromkeys(
        ["log_partition", "marginals", "pair_marginals", "entropy", "decode"], ()
    )
    for name, arguments in calls.items():
        torch.manual_seed(1)
        found = getattr(crf, name)(emissions, *arguments, mask=MASK)
        torch.manual_seed(1)
        expected = getattr(functional, f"tree_crf_{name}")(
            emissions, transitions, None, *arguments, start=start, end=end, mask=MASK.bool()
        )
        torch.testing.assert_close(found, expected)


def test_the_loss_is_the_log_partition_less_the_score():
    crf, emissions = tagger(num_edge_types=2), torch.randn(3, 6, 5, requires_grad=True)
    structure = {"mask": MASK, "edge_types": torch.randint(2, (3, 6))}
    labels = crf.sample(emissions, 1, **structure)[:, 0]
    difference = crf.log_partition(emissions, **structure) - crf.score(
        emissions, labels, **structure
    )
    losses = crf(emissions, labels, reduction="none", **structure)
    assert_same(*(with_gradients(each, crf, emissions) for each in (losses, difference)))


def test_a_forbidden_path_scores_minus_infinity_and_has_no_gradient():
    crf = tagger()
    scores = crf.score(torch.randn(1, 2, 5), torch.tensor([[[2, 3], [0, 2], [0, 1], [-1, -1]]]))
    assert (scores == -math.inf).all()
    scores.sum().backward()
    assert all((parameter.grad == 0).all() for parameter in crf.parameters())


def test_a_generator_repeats_its_samples_and_leaves_the_default_one_alone():
    crf, emissions = tagger(), torch.randn(3, 6, 5)
    state = torch.get_rng_state()
    first, again, other = (
        crf.sample(emissions, 9, torch.Generator().manual_seed(seed)) for seed in (1, 1, 2)
    )
    assert first.equal(again)
    assert not first.equal(other)
    assert torch.get_rng_state().equal(state)


def test_weight_decay_leaves_the_constraints_whole():
    crf, emissions = tagger(), torch.randn(3, 6, 5)
    labels = crf.decode(emissions, mask=MASK)
    optimizer = torch.optim.SGD(crf.parameters(), lr=0.1, weight_decay=0.5)
    for _ in range(3):
        optimizer.zero_grad()
        crf(emissions, labels, mask=MASK).backward()
        optimizer.step()
    assert all(parameter.isfinite().all() for parameter in crf.parameters())
    assert (crf.pair_marginals(emissions)[..., ~crf.allowed] == 0).all()


def test_the_constraints_survive_the_meta_device():
    with torch.device("meta"):
        crf = tagger()
    crf.to_empty(device="cpu").reset_parameters()
    torch.testing.assert_close(dict(crf.named_buffers()), tag_constraints(TAGS, "BIOES"))


class Decoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.plain, self.typed, self.compat = tagger(), tagger(num_edge_types=2), compat.CRF(5)
        for parameter in self.compat.parameters():
            parameter.data.normal_().round_()

    def forward(self, emissions, mask, edge_types):
        return (
            self.plain.decode(emissions, mask=mask),
            self.typed.decode(emissions, edge_types=edge_types),
            self.compat.decode_padded(emissions.transpose(0, 1).round(), mask.T),  # With ties.
        )


def test_decoding_exports_to_onnx_for_any_length_and_batch():
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")

    def inputs(*shape):
        mask = (torch.rand(shape) < 0.7).long()
        return {
            "emissions": torch.randn(*shape, 5),
            "mask": mask,
            "edge_types": torch.randint(2, shape),
        }

    decoder = Decoder().eval()
    program = torch.onnx.export(
        decoder,
        tuple(inputs(2, 6).values()),
        dynamo=True,
        dynamic_shapes=[{0: "batch", 1: "length"}] * 3,
        verbose=False,
    )
    session = runtime.InferenceSession(program.model_proto.SerializeToString())
    for shape in ((1, 1), (7, 3), (5, 40)):
        given = inputs(*shape)
        if shape == (5, 40):  # An empty chain, an impossible one, and one with NaN.
            given["mask"][0], given["mask"][1:3, 4] = 0, 1
            given["emissions"][1, 4], given["emissions"][2, 4, 3] = -math.inf, math.nan
        found = session.run(None, {name: value.numpy() for name, value in given.items()})
        torch.testing.assert_close([torch.from_numpy(each) for each in found], decoder(**given))


def test_the_exported_decoder_ignores_a_huge_score_that_no_step_allows():
    emissions = torch.tensor([[[0.0, 1, 0], [0, 1, 1e9], [0, 1, 0]]])
    allowed = torch.tensor([True, True, False]).repeat(3, 1)
    problem = Problem(emissions, torch.zeros(3, 3), allowed=allowed)
    assert decode_chain(problem).tolist() == [[1, 1, 1]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ChainCRF(0), "num_labels: expected at least 1"),
        (lambda: ChainCRF(2, num_edge_types=0), "num_edge_types: expected at least 1"),
        (lambda: ChainCRF(2, allowed_start=[True]), r"allowed_start: expected shape \(2,\)"),
        (lambda: ChainCRF(2, allowed_end=torch.ones(2)), "allowed_end: expected dtype"),
        (lambda: ChainCRF(2).decode(torch.zeros(4, 2)), "emissions: expected shape"),
        (lambda: ChainCRF(2).decode(torch.zeros(1, 4, 2), mask=torch.ones(1, 4)), "mask: expected"),
    ],
)
def test_a_bad_argument_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
