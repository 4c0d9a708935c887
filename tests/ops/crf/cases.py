"""Seeded random problems, and the results of every call on one."""

import math
import random

import torch

from fastconvlstm import backend, functional
from fastconvlstm.ops.crf import inputs, op, route, scoring

SCORES = ("emissions", "transitions", "start", "end")
BASIC_QUERIES = ("loss", "log-partition", "marginals", "decoded")
ALL_QUERIES = (*BASIC_QUERIES, "pair marginals", "entropy", "top-k", "samples")
TOP_K, DRAWS = 5, 3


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


def random_extended_problem(seed, batch, nodes, size, dtype=torch.float64, **fixed):
    """Like random_problem, and may have `chain`, `edge_types`, `constraints` and `label_sets`."""
    rng, generator = random.Random(f"extended {seed}"), torch.Generator().manual_seed(seed + 1)
    has = {
        name: fixed.get(name, rng.random() < 0.5)
        for name in ("chain", "edge_types", "constraints", "label_sets")
    }
    problem = random_problem(seed, batch, nodes, size, dtype, **fixed)
    absent = torch.zeros(batch, nodes).bool() if problem["mask"] is None else ~problem["mask"]

    def scores(*shape):
        return torch.randn(shape, generator=generator).to(dtype) * fixed.get("scale", 2)

    def chance(probability, *shape):
        return torch.rand(shape, generator=generator) < probability

    if has["chain"]:
        problem["parents"] = None
        problem["start"], problem["end"] = (rng.choice([None, scores(size)]) for _ in range(2))
    if has["edge_types"]:
        count = rng.choice([1, 3, nodes])
        forbidden = chance(fixed.get("forbidden", 0.1), count, size, size)
        problem["transitions"] = scores(count, size, size).masked_fill(forbidden, -math.inf)
        types = torch.randint(count, (batch, nodes), generator=generator)
        problem["edge_types"] = rng.choice([types[0], types.masked_fill(absent, 2**40)])
        if has["chain"]:  # A root's type is never read.
            problem["edge_types"][..., 0] = -1
    if has["constraints"]:
        problem["allowed"] = chance(0.8, size, size) | torch.eye(size, dtype=torch.bool)
        problem["transitions"][..., ~problem["allowed"]] = math.nan
        for name in ("start", "end"):
            if problem.get(name) is not None:
                problem[f"allowed_{name}"] = chance(0.8, size)

    # Most samples get labels that the new structure does not forbid.
    with backend("reference"):
        drawn = op.sample(as_problem(without_labels(problem)), 1, generator)[:, 0]
    labels = problem["labels"]
    labels = torch.where(chance(0.8, batch, 1) & (drawn >= 0) & (labels >= 0), drawn, labels)
    if has["label_sets"]:
        labels = (labels[..., None] == torch.arange(size)) | (labels[..., None] == -100)
        labels |= chance(0.3, batch, nodes, 1) & chance(0.5, batch, nodes, size)
    return problem | {"labels": labels}


def as_problem(arguments):
    """The Problem of such keyword arguments. Only modules pass constraints, so this goes below."""
    problem = inputs.make_problem(**without_labels(arguments))
    return inputs.with_gold(problem, arguments["labels"]) if "labels" in arguments else problem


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
        if problem.get(score) is not None
    }
    value = function(**{**problem, **leaves})
    weights = torch.randn(value.shape, generator=torch.Generator().manual_seed(0)).to(value)
    gradients = torch.autograd.grad(value, list(leaves.values()), weights, materialize_grads=True)
    of_scores = {f"{name} by {score}": grad for score, grad in zip(leaves, gradients, strict=True)}
    return {name: value.detach(), **of_scores}


def without_labels(problem):
    return {name: value for name, value in problem.items() if name != "labels"}


def sampling_noise(problem):
    """Float32 values, so that every dtype and device can have the same."""
    batch, nodes, _ = problem["emissions"].shape
    noise = torch.rand(batch, DRAWS, nodes, generator=torch.Generator().manual_seed(0))
    return noise.to(problem["emissions"])


def _differentiated(name, function, has_labels=False):
    def results(problem):
        arguments = problem if has_labels else without_labels(problem)
        return with_gradients(name, lambda **given: function(as_problem(given)), arguments)

    return results


def _top_k(problem):
    """Labellings whose scores tie within rounding may swap, so their own scores stand for them."""
    unlabelled = as_problem(without_labels(problem))
    scores, labels = op.topk(unlabelled, TOP_K)
    rescored = scoring.score(as_problem(without_labels(convert(problem, torch.float64))), labels)
    is_repeat = (labels[:, :, None] == labels[:, None]).all(3).tril(-1).any(2)
    return {
        "top-k scores": scores,
        "top-k rescored": rescored.where(scores.isfinite(), scores),
        "top-k repeats": (is_repeat & scores.isfinite()).long(),
        "top-k blanks": (labels == -1).long(),
    }


def _samples(problem):
    call = route.choose_route(as_problem(without_labels(problem)))
    return {"samples": op.draw(call, sampling_noise(problem))}


_QUERIES = {
    "loss": _differentiated("loss", op.value, has_labels=True),
    "log-partition": _differentiated("log-partition", op.value),
    "marginals": _differentiated("marginals", op.marginals),
    "pair marginals": _differentiated("pair marginals", op.pair_marginals),
    "entropy": _differentiated("entropy", op.entropy),
    "decoded": lambda problem: {"decoded": op.decode(as_problem(without_labels(problem)))},
    "top-k": _top_k,
    "samples": _samples,
}


def all_results(problem, queries=BASIC_QUERIES):
    return {name: x for query in queries for name, x in _QUERIES[query](problem).items()}


def assert_results_close(got, expected, tolerance):
    """Errors count against each result's largest finite value, or 1 if that is larger."""
    assert got.keys() == expected.keys()
    for name, truth in expected.items():
        scale = max(1, float(truth.nan_to_num(0, 0, 0).abs().max())) * truth.is_floating_point()
        torch.testing.assert_close(
            got[name].to(truth),
            truth,
            rtol=0,
            atol=tolerance * scale,
            equal_nan=True,
            msg=lambda message, name=name: f"{name}: {message}",
        )


def assert_matches(problem, expected, dtype=torch.float32, device=None, queries=BASIC_QUERIES):
    """Rounding is relative to the largest score, with a few units in the last place an edge."""
    scores = [problem[name].nan_to_num(0, 0, 0) for name in SCORES if problem.get(name) is not None]
    largest = max(float(score.abs().max()) for score in scores)
    tolerance = max(5e-5 if dtype == torch.float32 else 1e-12, 4 * largest * torch.finfo(dtype).eps)
    assert_results_close(all_results(convert(problem, dtype, device), queries), expected, tolerance)


def assert_matches_reference(problem, dtype=torch.float32, device=None, queries=BASIC_QUERIES):
    with backend("reference"):
        expected = all_results(problem, queries)
    assert_matches(problem, expected, dtype, device, queries)
