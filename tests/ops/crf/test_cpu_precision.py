"""The C++ kernels stay precise over many nodes, and over scores that lie far apart."""

import math

import pytest
import torch

import fastconvlstm
from fastconvlstm import functional
from tests.ops.crf.cases import ALL_QUERIES, all_results, assert_matches_reference, convert

# With three labels and a chain, these reach each of the general algorithms on any machine.
each_algorithm = pytest.mark.parametrize(
    ("batch", "own_trees"),
    [(1, False), (8, False), (1, True)],
    ids=["chain", "samples in lanes", "labels in lanes"],
)


def chain(batch, nodes, own_trees):
    parents = torch.arange(nodes) - 1
    return parents.repeat(batch, 1) if own_trees else parents


@each_algorithm
def test_a_chain_of_100_000_nodes_stays_precise(batch, own_trees):
    # If a table's rows are equal, the nodes are independent.
    emissions = torch.randn(batch, 100_000, 3, requires_grad=True)
    row = torch.tensor([0.3, -1.1, 2.0], requires_grad=True)
    labels, parents = torch.randint(3, (batch, 100_000)), chain(batch, 100_000, own_trees)
    loss = functional.tree_crf_loss(emissions, row.expand(3, 3), parents, labels, start=row)
    scores = emissions.double() + row
    expected = torch.nn.functional.cross_entropy(scores.mT, labels, reduction="sum") / batch
    torch.testing.assert_close(loss, expected.float(), rtol=1e-6, atol=0)
    for got, truth in zip(
        *(torch.autograd.grad(x, (emissions, row)) for x in (loss, expected)), strict=True
    ):
        torch.testing.assert_close(got, truth, rtol=1e-5, atol=1e-6)
    with torch.no_grad():
        decoded = functional.tree_crf_decode(emissions, row.expand(3, 3), parents, start=row)
        entropy = functional.tree_crf_entropy(emissions, row.expand(3, 3), parents, start=row)
    shortfall = scores.amax(2) - scores.gather(2, decoded[..., None])[..., 0]
    assert shortfall.max() < 1e-5
    expected = torch.special.entr(scores.softmax(2)).sum((1, 2))
    torch.testing.assert_close(entropy, expected.float(), rtol=1e-6, atol=0)


@pytest.mark.parametrize("batch", [1, 8])
def test_gradients_of_marginals_stay_precise_along_a_chain(batch):
    scores = torch.randn(batch, 30_000, 5), torch.randn(5, 5)
    incoming, found = torch.randn_like(scores[0]), []
    for dtype in (torch.float32, torch.float64):
        leaves = [score.to(dtype, copy=True).requires_grad_() for score in scores]
        marginals = functional.tree_crf_marginals(*leaves, torch.arange(30_000) - 1)
        found.append(torch.autograd.grad(marginals, leaves, incoming.to(dtype)))
    for got, truth in zip(*found, strict=True):
        assert (got - truth).norm() < 5e-6 * truth.norm()


@pytest.mark.parametrize("batch", [1, 8])
def test_a_star_of_10_000_nodes_stays_precise(batch):
    problem = {
        "emissions": torch.randn(batch, 10_000, 3).double(),
        "transitions": (torch.eye(3) * 0.02).double(),  # Weak, so that the hub stays in doubt.
        "parents": torch.tensor([-1] + [0] * 9_999),
        "labels": torch.randint(3, (batch, 10_000)),
    }
    assert_matches_reference(problem)


@each_algorithm
def test_a_label_that_falls_far_behind_keeps_its_digits(batch, own_trees):
    # No label may change. On the way up from the leaf, label 1 falls 20,000 behind and catches up.
    emissions = torch.zeros(batch, 401, 3)
    emissions[:, 201:, 0], emissions[:, 1:201, 1], emissions[:, 0, 1] = 100.1, 100.1, 1
    transitions = torch.eye(3).log()
    marginals = functional.tree_crf_marginals(emissions, transitions, chain(batch, 401, own_trees))
    expected = torch.tensor([0, 1, -math.inf]).softmax(0).expand_as(marginals)
    torch.testing.assert_close(marginals, expected, rtol=0, atol=1e-5)


@pytest.mark.filterwarnings("ignore::fastconvlstm.SlowPathWarning")
@pytest.mark.parametrize("huge", [-3e38, -1e20, -1e9, 1e9, 1e30])
@pytest.mark.parametrize("name", ["emissions", "transitions", "start"])
@each_algorithm
def test_equal_huge_scores_change_no_probability(batch, own_trees, name, huge):
    problem = {
        "emissions": torch.randn(batch, 4, 3),
        "transitions": 50 * torch.randn(3, 3),
        "start": torch.randn(3),
        "parents": chain(batch, 4, own_trees),
    }
    scores = problem["emissions"][:, 2] if name == "emissions" else problem[name]
    scores.zero_()
    scores[..., 0] = -math.inf
    queries = ("pair marginals", "entropy")
    with fastconvlstm.backend("reference"):
        expected = all_results(convert(problem, torch.float64), (*queries, "marginals"))
    scores += huge
    got = all_results(problem, queries) | {"marginals": functional.tree_crf_marginals(**problem)}
    for result, values in got.items():
        torch.testing.assert_close(values, expected[result].float(), rtol=0, atol=2e-5)


@each_algorithm
def test_a_huge_transition_may_count_in_some_samples_only(batch, own_trees):
    emissions, transitions = torch.randn(batch + 1, 4, 3), torch.randn(3, 3)
    emissions[0, :, 2] = -math.inf
    problem = {"emissions": emissions, "parents": chain(batch + 1, 4, own_trees)}
    expected = all_results(problem | {"transitions": transitions}, ALL_QUERIES[1:])
    transitions[2, 2] = 1e9
    with pytest.warns(fastconvlstm.SlowPathWarning, match="transition.* above a million"):
        got = all_results(problem | {"transitions": transitions}, ALL_QUERIES[1:])
    assert (got["marginals"][1:, :, 2] == 1).all()
    for name in got:
        if "transitions" not in name:
            torch.testing.assert_close(got[name][0], expected[name][0], rtol=0, atol=1e-5)


def test_the_floating_point_mode_is_restored():
    functional.tree_crf_log_partition(torch.zeros(1, 2, 2), torch.zeros(2, 2), [-1, 0])
    assert torch.tensor(1e-30) * 1e-10 > 0


@pytest.mark.parametrize("batch", [1, 32])
def test_a_huge_score_that_a_constraint_rules_out_changes_no_binary_label(batch):
    emissions, transitions = torch.randn(batch, 9, 2), torch.randn(2, 2)
    transitions[:, 1] = -math.inf
    expected = functional.tree_crf_decode(emissions, transitions, None)
    emissions[:, 1, 1] = 1e9
    with fastconvlstm.explain() as routes:
        assert torch.equal(functional.tree_crf_decode(emissions, transitions, None), expected)
    assert routes[0].fallback is not None
