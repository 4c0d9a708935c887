"""The C++ kernels on every instruction set, by each of their routes."""

import math
import random

import pytest
import torch

import fastconvlstm
from fastconvlstm import functional
from fastconvlstm.ops.extension import native
from tests.ops.crf.cases import (
    ALL_QUERIES,
    BASIC_QUERIES,
    all_results,
    assert_matches,
    assert_results_close,
    convert,
    random_extended_problem,
    random_problem,
    without_labels,
)

# Samples are left out where there are so many that rounding may tip one of them.
SMOOTH_QUERIES = tuple(query for query in ALL_QUERIES if query != "samples")
PLAIN = {"own_trees": False, "masked": False, "counts": False, "forbidden": 0, "unknown": 0}


@pytest.fixture(autouse=True)
def _restore_settings():
    target, threads = native.target(), torch.get_num_threads()
    yield
    native.set_target(target)
    torch.set_num_threads(threads)


def check_every_target(problem, queries=ALL_QUERIES, dtypes=(torch.float32,)):
    """Yields the routes of each instruction set, once its results have matched the reference."""
    with fastconvlstm.backend("reference"):
        expected = all_results(problem, queries)
    for target in native.targets():
        native.set_target(target)
        with fastconvlstm.explain() as routes:
            for dtype in dtypes:
                assert_matches(problem, expected, dtype, queries=queries)
        yield routes


def hidden_markov_model(batch, nodes, size, reach, low=-math.inf):
    """Labels rise from 0 by up to `reach` a step. Emissions are Gaussian around one path."""
    labels = torch.arange(size)
    rise = labels - labels[:, None]
    path = (torch.rand(batch, nodes) < 0.5).cumsum(1).clamp(max=size - 1)
    path[:, 0] = 0
    measured = path[..., None] + torch.randn(batch, nodes, 1)
    return {
        "emissions": (-((measured - labels) ** 2)).double(),
        "transitions": torch.randn(size, size)
        .masked_fill((rise < 0) | (rise > reach), low)
        .double(),
        "start": torch.zeros(size).masked_fill(labels > 0, low).double(),
        "parents": None,
        "labels": path.masked_fill(torch.rand(batch, nodes) < 0.4, -100),
    }


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5, 8, 9, 16, 17, 32, 33, 70])
def test_every_target_matches_the_reference(size):
    for seed in range(100 * size, 100 * size + 5):
        rng = random.Random(seed)
        batch, nodes = rng.choice([1, 2, 3, 8, 17, 70]), rng.choice([1, 2, 7, 20])
        problem = random_extended_problem(seed, min(batch, 5_000 // size**2), nodes, size)
        for routes in check_every_target(problem, dtypes=(torch.float32, torch.float64)):
            assert {route.backend for route in routes} == {"cpu"}


@pytest.mark.parametrize("seed", range(8))
def test_samples_in_lanes_with_cut_trees_and_padded_chains(seed):
    features = {"own_trees": False, "masked": True, "table_axes": 2 + seed // 4}
    features |= {"chain": seed % 2 == 1, "edge_types": False}
    problem = random_extended_problem(seed, 30, 9, 3, **features)
    if features["chain"]:
        problem["mask"] = problem["mask"].cummin(1).values
    for routes in check_every_target(problem):
        assert routes[0].algorithm.startswith("samples in lanes")


@pytest.mark.parametrize("seed", range(12))
def test_a_few_chains_with_few_labels(seed):
    features = {"chain": True, "edge_types": False, "table_axes": 2}
    problem = random_extended_problem(
        seed, 1 + seed % 2, [1, 6, 300][seed % 3], 1 + seed % 4, **features
    )
    for routes in check_every_target(problem, BASIC_QUERIES):
        assert routes[0].algorithm.startswith("chain")


@pytest.mark.parametrize("seed", range(12))
def test_binary_labels_with_and_without_their_shortcut(seed):
    rng = random.Random(seed)
    features = PLAIN | {"table_axes": 2 + seed % 2, "unknown": 0.1 * (seed == 0)}
    shape = rng.choice([16, 33, 70]), rng.choice([1, 7, 300]), 2
    problem = random_problem(seed, *shape, **features, scale=rng.choice([1, 3]))
    if seed % 4 < 2:
        problem["transitions"][..., 0, 1] = -math.inf  # A child implies its parent.
        problem["labels"][::2] = 0
    gives_up = seed % 5 == 4
    if seed % 5 > 2:
        problem["emissions"][-1, 0, 1] = -math.inf if gives_up else 8e3
    torch.set_num_threads(1 + seed % 3)
    for routes in check_every_target(problem, BASIC_QUERIES):
        assert routes[-1].algorithm == ("samples in lanes" if gives_up else "binary")
        assert (routes[-1].fallback is not None) == gives_up


@pytest.mark.parametrize(("batch", "size"), [(2, 64), (32, 17)])
def test_a_sparse_table_goes_over_its_allowed_pairs(batch, size):
    problem = hidden_markov_model(batch, 20, size, reach=1)
    for routes in check_every_target(problem, SMOOTH_QUERIES):
        assert all(
            "sparse table" in route.algorithm for route in routes if route.pass_name == "forward"
        )
        assert not any(route.fallback for route in routes[2:])


@pytest.mark.parametrize("low", [-math.inf, -1e2])
@pytest.mark.parametrize(("batch", "size"), [(2, 64), (32, 17)])
def test_sums_that_underflow_are_redone(batch, size, low):
    problem = hidden_markov_model(batch, 12, size, reach=size, low=low)
    problem["emissions"][:, 6:] = problem["emissions"][:, 6:].flip(2) * 0.1
    problem["emissions"][:, 9, 0] += 300  # So that labels with lost sums turn out to matter.
    for routes in check_every_target(problem, SMOOTH_QUERIES):
        assert "extended range" in routes[2].fallback


@pytest.mark.parametrize("unknown", [0.3, 0.9])
@pytest.mark.parametrize("batch", [2, 32])
def test_the_zeros_that_constraints_make_are_not_redone(batch, unknown):
    tags = ["O", *(f"{part}-{kind}" for kind in "XYZW" for part in "BILU")]
    crf = fastconvlstm.ChainCRF(len(tags), **fastconvlstm.tag_constraints(tags, "BILOU"))
    emissions = torch.randn(batch, 30, len(tags))
    labels = crf.sample(emissions, 1)[:, 0].masked_fill(torch.rand(batch, 30) < unknown, -100)
    with fastconvlstm.explain() as routes:
        loss = crf(emissions, labels)
    with fastconvlstm.backend("reference"):
        torch.testing.assert_close(loss, crf(emissions, labels))
    assert routes[0].algorithm.endswith("unknown labels summed out")
    assert routes[0].fallback is None


@pytest.mark.parametrize(
    ("algorithm", "shape", "features"),
    [
        ("binary", (150, 300, 2), {"table_axes": 2}),
        ("binary", (150, 300, 2), {"table_axes": 3}),
        ("samples in lanes", (128, 90, 9), {"table_axes": 2, "unknown": 0.3, "masked": True}),
        ("samples in lanes", (128, 90, 9), {"table_axes": 3, "unknown": 0.8}),
        ("labels in lanes", (80, 60, 9), {"table_axes": 2, "own_trees": True, "masked": True}),
        ("labels in lanes", (80, 60, 9), {"table_axes": 3, "own_trees": True, "unknown": 0.3}),
        ("labels in lanes", (80, 60, 9), {"table_axes": 4, "own_trees": True, "unknown": 0.3}),
        ("labels in lanes", (2, 600, 33), {"table_axes": 2, "unknown": 0.3, "scale": 30}),
        ("labels in lanes", (2, 600, 33), {"table_axes": 3, "unknown": 0.3}),
        ("labels in lanes", (2, 600, 33), {"table_axes": 4, "unknown": 0.8}),
    ],
)
def test_threads_share_the_work_and_repeat_their_bits(algorithm, shape, features):
    problem = random_problem(0, *shape, **PLAIN | {"scale": 1} | features)
    if problem["parents"].dim() == 1:
        problem["parents"] = (torch.arange(shape[1]) - 1) // 3
    torch.set_num_threads(3)
    queries = ("loss", "decoded") if algorithm == "binary" else ("loss", "entropy", "top-k")
    for routes in check_every_target(problem, queries):
        assert all(route.algorithm.startswith(algorithm) for route in routes)
        assert {route.threads for route in routes} == {3}
    single = convert(problem, torch.float32)
    assert_results_close(all_results(single, queries), all_results(single, queries), 0)


def test_threads_share_subtrees_whose_edges_have_types():
    features = PLAIN | {"chain": False, "edge_types": True, "constraints": False, "unknown": 0.3}
    problem = random_extended_problem(0, 1, 800, 33, **features)
    problem["parents"] = (torch.arange(800) - 1) // 3
    torch.set_num_threads(2)
    for routes in check_every_target(problem, ("loss", "marginals")):
        assert {route.threads for route in routes} == {2}


def test_threads_share_the_samples_of_a_star_with_large_tables():
    problem = random_problem(0, 70, 20, 33, **PLAIN, table_axes=3)
    problem["parents"] = torch.tensor([-1] + [0] * 19)
    torch.set_num_threads(2)
    for routes in check_every_target(problem, ("loss",)):
        assert {route.threads for route in routes} == {2}


@pytest.mark.parametrize("name", ["log_partition", "marginals", "entropy"])
@pytest.mark.parametrize(("batch", "nodes", "own_trees"), [(70, 40, True), (2, 600, False)])
def test_settings_may_change_before_the_backward_pass(batch, nodes, own_trees, name):
    problem = random_problem(0, batch, nodes, 33, own_trees=own_trees, forbidden=0, table_axes=2)
    problem = without_labels(problem)
    emissions = problem["emissions"].requires_grad_()
    torch.set_num_threads(3)
    loss = getattr(functional, f"tree_crf_{name}")(**problem).square().sum()
    expected = torch.autograd.grad(loss, emissions, retain_graph=True)
    torch.set_num_threads(1)
    assert torch.equal(*torch.autograd.grad(loss, emissions, retain_graph=True), *expected)
    for target in native.targets():
        native.set_target(target)
        got = torch.autograd.grad(loss, emissions, retain_graph=True)
        torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("own_trees", [False, True])
def test_only_some_samples_have_unknown_labels(own_trees):
    problem = random_problem(1, 200, 6, 3, own_trees=own_trees, unknown=0, table_axes=3)
    problem["labels"][130, 2:] = -100
    for routes in check_every_target(problem, ("loss",)):
        assert routes[0].algorithm.endswith("unknown labels summed out")


def test_a_cycle_is_found_in_any_block():
    parents = (torch.arange(30) - 1).repeat(300, 1)
    parents[250, 0] = 5
    torch.set_num_threads(3)
    with pytest.raises(ValueError, match=r"cycle .* of sample 250"):
        functional.tree_crf_decode(torch.zeros(300, 30, 9), torch.zeros(9, 9), parents)
