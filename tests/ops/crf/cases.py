"""Seeded random problems, and the results of every call on one."""

import math
import random

import torch

from fastconvlstm import backend, functional

SCORES = ("emissions", "transitions", "start")


def random_forest(rng, nodes):
    """From a chain to a star, with a stray root now and then, in a random order of nodes."""
    reach = rng.choice([1, 2, nodes])
    hubs = rng.choice([2, nodes, nodes])
    names = rng.sample(range(nodes), nodes)
    parents = [-1] * nodes
    for node in range(1, nodes):
        if rng.random() > 0.1:
            parents[names[node]] = names[rng.randrange(max(node - reach, 0), node) % hubs]
    return parents


def random_problem(seed, batch, nodes, size, dtype=torch.float64, **fixed):
    """Keyword arguments of tree_crf_loss. The seed chooses each feature that is not fixed."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)

    def feature(name, *choices):
        return fixed.get(name, rng.choice(choices))

    def chance(probability, *shape):
        return torch.rand(shape, generator=generator) < probability

    def scores(*shape):
        values = torch.randn(shape, generator=generator) * feature("scale", 1, 1, 10, 200)
        forbidden = chance(feature("forbidden", 0, 0, 0.1, 0.3), *shape)
        return values.masked_fill(forbidden, -math.inf).to(dtype)

    trees = [random_forest(rng, nodes) for _ in range(batch)]
    problem = {
        "emissions": scores(batch, nodes, size),
        "transitions": scores(*(batch, nodes, size, size)[-feature("table_axes", 2, 3, 4) :]),
        "parents": torch.tensor(trees if feature("own_trees", False, True) else trees[0]),
        "start": feature("start", None, scores(size), scores(nodes, size)),
        "mask": None,
        "num_labels": None,
    }
    counts = torch.full((nodes,), size)
    if feature("counts", False, False, True):
        counts = problem["num_labels"] = torch.randint(1, size + 1, (nodes,), generator=generator)
        problem["emissions"][:, torch.arange(size) >= counts[:, None]] = math.nan
    if feature("masked", False, True):
        problem["mask"] = chance(0.8, batch, nodes)

    # Random labels are nearly always forbidden, so most samples take nearly the best ones.
    labels = torch.randint(2**30, (batch, nodes), generator=generator) % counts
    noisy = problem["emissions"] + 3 * torch.randn(batch, nodes, size, generator=generator)
    with backend("reference"):
        best = functional.tree_crf_decode(**{**problem, "emissions": noisy})
    labels = torch.where(chance(0.7, batch, 1) & (best >= 0), best, labels)
    labels[chance(feature("unknown", 0, 0, 0.3), batch, nodes)] = -100
    problem["labels"] = labels

    if problem["mask"] is not None:  # Absent nodes are never read.
        absent = ~problem["mask"]
        problem["emissions"][absent] = math.nan
        labels[absent] = 2**40
        if problem["parents"].dim() == 2:
            problem["parents"][absent] = 2**40
        if problem["transitions"].dim() == 4:
            problem["transitions"][absent] = math.nan
    return problem


def convert(problem, dtype=None, device=None):
    return {
        name: None if value is None else value.to(device, dtype if name in SCORES else None)
        for name, value in problem.items()
    }


def with_gradients(name, function, problem):
    """The function's value, and the gradients of a weighted sum of it."""
    leaves = {
        score: problem[score].detach().requires_grad_()
        for score in SCORES
        if problem[score] is not None
    }
    value = function(**{**problem, **leaves})
    weights = torch.randn(value.shape, generator=torch.Generator().manual_seed(0)).to(value)
    gradients = torch.autograd.grad(value, list(leaves.values()), weights, materialize_grads=True)
    of_scores = {f"{name} by {score}": grad for score, grad in zip(leaves, gradients, strict=True)}
    return {name: value.detach(), **of_scores}


def losses(**problem):
    return functional.tree_crf_loss(**problem, reduction="none")


def without_labels(problem):
    return {name: value for name, value in problem.items() if name != "labels"}


def all_results(problem):
    unlabelled = without_labels(problem)
    return {
        **with_gradients("loss", losses, problem),
        **with_gradients("log-partition", functional.tree_crf_log_partition, unlabelled),
        **with_gradients("marginals", functional.tree_crf_marginals, unlabelled),
        "decoded": functional.tree_crf_decode(**unlabelled),
    }


def assert_results_close(got, expected, tolerance):
    """Errors count against each result's largest finite value, or 1 if that is larger."""
    assert got.keys() == expected.keys()
    for name, truth in expected.items():
        scale = 0 if name == "decoded" else max(1, float(truth.nan_to_num(0, 0, 0).abs().max()))
        torch.testing.assert_close(
            got[name].to(truth),
            truth,
            rtol=0,
            atol=tolerance * scale,
            equal_nan=True,
            msg=lambda message, name=name: f"{name}: {message}",
        )


def assert_matches(problem, expected, dtype=torch.float32, device=None):
    """Rounding is relative to the largest score, with a few units in the last place an edge."""
    scores = [problem[name].nan_to_num(0, 0, 0) for name in SCORES if problem[name] is not None]
    largest = max(float(score.abs().max()) for score in scores)
    tolerance = max(5e-5 if dtype == torch.float32 else 1e-12, 4 * largest * torch.finfo(dtype).eps)
    assert_results_close(all_results(convert(problem, dtype, device)), expected, tolerance)


def assert_matches_reference(problem, dtype=torch.float32, device=None):
    with backend("reference"):
        expected = all_results(problem)
    assert_matches(problem, expected, dtype, device)
