"""The C++ kernels, on every instruction set and every way of sharing out the work."""

import math
import random

import pytest
import torch

import fastconvlstm
from fastconvlstm import functional
from fastconvlstm.ops.extension import native
from tests.ops.crf.cases import (
    all_results,
    assert_matches,
    assert_matches_reference,
    assert_results_close,
    convert,
    random_problem,
    without_labels,
)


@pytest.fixture(autouse=True)
def _restore_settings():
    target, threads = native.target(), torch.get_num_threads()
    yield
    native.set_target(target)
    torch.set_num_threads(threads)


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5, 8, 9, 16, 17, 32, 33, 70])
def test_every_target_matches_the_reference(size):
    for seed in range(100 * size, 100 * size + 8):
        rng = random.Random(seed)
        batch, nodes = rng.choice([1, 2, 3, 8, 17, 70]), rng.choice([1, 2, 7, 20])
        problem = random_problem(seed, min(batch, 10_000 // size**2), nodes, size)
        with fastconvlstm.backend("reference"):
            expected = all_results(problem)
        for target in native.targets():
            native.set_target(target)
            for dtype in (torch.float32, torch.float64):
                assert_matches(problem, expected, dtype)


@pytest.mark.parametrize("seed", range(16))
def test_binary_labels_with_and_without_their_shortcut(seed):
    rng = random.Random(seed)
    features = {"own_trees": False, "masked": False, "counts": False, "table_axes": 2 + seed % 2}
    features |= {"forbidden": 0, "unknown": 0.1 * (seed == 0), "scale": rng.choice([1, 3, 30])}
    problem = random_problem(seed, rng.choice([16, 33, 70]), rng.choice([1, 7, 300]), 2, **features)
    if seed % 4 < 2:
        problem["transitions"][..., 0, 1] = -math.inf  # A child implies its parent.
        problem["labels"][::2] = 0
    if seed % 5 == 4:
        problem["emissions"][-1, 0, 1] = rng.choice([8e3, -math.inf])
    with fastconvlstm.backend("reference"):
        expected = all_results(problem)
    torch.set_num_threads(1 + seed % 3)
    for target in native.targets():
        native.set_target(target)
        assert_matches(problem, expected)


@pytest.mark.parametrize("table_axes", [2, 3, 4])
@pytest.mark.parametrize(
    ("batch", "nodes", "size", "own_trees"),
    [(150, 150, 2, False), (130, 30, 9, False), (70, 40, 9, True), (2, 250, 33, False)],
    ids=["binary", "samples-in-lanes", "own-trees", "subtrees"],
)
def test_threads_share_the_work_and_repeat_their_bits(batch, nodes, size, own_trees, table_axes):
    features = {"table_axes": table_axes, "own_trees": own_trees, "forbidden": 0}
    problem = random_problem(size + table_axes, batch, nodes, size, **features)
    if not own_trees:
        problem["parents"] = (torch.arange(nodes) - 1) // 3
    torch.set_num_threads(3)
    assert_matches_reference(problem)
    single = convert(problem, torch.float32)
    assert_results_close(all_results(single), all_results(single), 0)


def test_threads_share_the_samples_of_a_star_with_large_tables():
    problem = random_problem(0, 70, 6, 33, own_trees=False, table_axes=3, forbidden=0)
    problem["parents"] = torch.tensor([-1, 0, 0, 0, 0, 0])
    torch.set_num_threads(2)
    assert_matches_reference(problem)


@pytest.mark.parametrize("name", ["log_partition", "marginals"])
@pytest.mark.parametrize(("batch", "nodes", "own_trees"), [(70, 40, True), (2, 250, False)])
def test_threads_may_change_before_the_backward_pass(batch, nodes, own_trees, name):
    problem = without_labels(random_problem(0, batch, nodes, 33, own_trees=own_trees, forbidden=0))
    emissions = problem["emissions"].requires_grad_()
    gradients = []
    for threads in (3, 1):
        torch.set_num_threads(3)
        result = getattr(functional, f"tree_crf_{name}")(**problem)
        torch.set_num_threads(threads)
        gradients += torch.autograd.grad(result.square().sum(), emissions)
    assert torch.equal(*gradients)


@pytest.mark.parametrize("own_trees", [False, True])
def test_only_some_blocks_have_unknown_labels(own_trees):
    problem = random_problem(1, 200, 6, 3, own_trees=own_trees, unknown=0, table_axes=3)
    problem["labels"][130, 2:] = -100
    assert_matches_reference(problem)


def test_a_cycle_is_found_in_any_block():
    parents = (torch.arange(30) - 1).repeat(300, 1)
    parents[250, 0] = 5
    torch.set_num_threads(3)
    with pytest.raises(ValueError, match=r"cycle .* of sample 250"):
        functional.tree_crf_decode(torch.zeros(300, 30, 9), torch.zeros(9, 9), parents)


@pytest.mark.parametrize("batch", [1, 8])
def test_a_chain_of_100_000_nodes_stays_precise(batch):
    # If a table's rows are equal, the nodes are independent.
    emissions = torch.randn(batch, 100_000, 3, requires_grad=True)
    row = torch.tensor([0.3, -1.1, 2.0], requires_grad=True)
    labels, parents = torch.randint(3, (batch, 100_000)), torch.arange(100_000) - 1
    loss = functional.tree_crf_loss(emissions, row.expand(3, 3), parents, labels, start=row)
    scores = emissions.double() + row
    expected = torch.nn.functional.cross_entropy(scores.mT, labels, reduction="sum") / batch
    torch.testing.assert_close(loss, expected.float(), rtol=1e-6, atol=0)
    for got, truth in zip(
        *(torch.autograd.grad(x, (emissions, row)) for x in (loss, expected)), strict=True
    ):
        torch.testing.assert_close(got, truth, rtol=1e-5, atol=1e-6)
    decoded = functional.tree_crf_decode(emissions, row.expand(3, 3), parents, start=row)
    shortfall = scores.amax(2) - scores.gather(2, decoded[..., None])[..., 0]
    assert shortfall.max() < 1e-5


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
    problem = random_problem(0, batch, 2, 3, own_trees=False, masked=False, counts=False)
    problem |= {
        "emissions": torch.randn(batch, 10_000, 3).double(),
        "transitions": (torch.eye(3) * 0.02).double(),  # Weak, so that the hub stays in doubt.
        "start": None,
        "parents": torch.tensor([-1] + [0] * 9_999),
        "labels": torch.randint(3, (batch, 10_000)),
    }
    assert_matches_reference(problem)


def test_a_label_that_falls_far_behind_can_still_win():
    # Rescaled probabilities alone would lose label 1 for good on the way up from the leaf.
    emissions = torch.zeros(8, 60, 2)
    emissions[:, 40:, 0], emissions[:, :40, 1] = 10, 10
    transitions = torch.tensor([[0, -math.inf], [-math.inf, 0]])
    for samples in (emissions, emissions[:1]):
        marginals = functional.tree_crf_marginals(samples, transitions, torch.arange(60) - 1)
        assert (marginals[..., 1] == 1).all()


def test_the_floating_point_mode_is_restored():
    functional.tree_crf_log_partition(torch.zeros(1, 2, 2), torch.zeros(2, 2), [-1, 0])
    assert torch.tensor(1e-30) * 1e-10 > 0
