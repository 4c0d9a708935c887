"""Inputs that break other CRF packages, on every back end."""

import math
from functools import partial

import pytest
import torch

from fastconvlstm import functional
from tests.ops.crf.cases import (
    ALL_QUERIES,
    all_results,
    assert_matches_reference,
    assert_results_close,
    convert,
    without_labels,
)

# The C++ kernels lay a few labels out differently once there are enough samples.
each_layout = pytest.mark.parametrize(
    ("backend", "batch"),
    [("reference", 1), ("cpu", 1), ("cpu", 8), ("triton", 1)],
    indirect=["backend"],
)


def chain(batch, nodes=3, size=3):
    return {
        "emissions": torch.randn(batch, nodes, size).double(),
        "transitions": torch.randn(size, size).double(),
        "parents": torch.arange(nodes) - 1,
        "start": torch.randn(size).double(),
        "mask": None,
        "labels": torch.zeros(batch, nodes, dtype=torch.int64),
    }


@pytest.fixture
def run(device):
    return lambda problem: convert(
        all_results(convert(problem, torch.float32, device)), None, "cpu"
    )


def test_a_sibling_hears_the_other_through_their_parent(device):
    emissions = torch.tensor([[[0.0, 0], [0, 5], [0, 0]]], device=device)
    tables = 5 * torch.eye(2, device=device).expand(3, 2, 2)
    marginals = functional.tree_crf_marginals(emissions, tables, [-1, 0, 0])
    assert marginals[0, 2, 1].item() == pytest.approx(0.9802, abs=1e-4)


@each_layout
def test_padding_is_never_read(batch, run):
    padded = chain(batch) | {"mask": torch.tensor([True, True, False]).expand(batch, 3)}
    padded["labels"][:] = torch.tensor([1, 2, -100])
    padded["emissions"][:, 2] = math.nan
    short = {name: padded[name][:, :2] for name in ("emissions", "labels")}
    got, expected = (
        run(padded),
        run(padded | short | {"parents": torch.tensor([-1, 0]), "mask": None}),
    )
    for name in ("loss", "loss by transitions", "loss by start"):
        torch.testing.assert_close(got[name], expected[name])
    assert (got["loss by emissions"][:, 2] == 0).all()
    assert (got["decoded"][:, 2] == -1).all()


@pytest.mark.parametrize("score", [0, 3e4])
@each_layout
def test_a_forbidden_label_is_never_used_whatever_its_score(score, batch, device, run):
    problem = chain(batch)
    problem["transitions"][:, 2] = -math.inf
    problem["emissions"][:, 1:, 2] = -math.inf
    expected = run(problem)
    problem["emissions"][:, 1:, 2] = score
    got = run(problem)
    assert_results_close(got, expected, 1e-5)
    assert all(result.isfinite().all() for result in got.values())
    assert (got["marginals"][:, 1:, 2] == 0).all()
    assert (got["loss by transitions"][:, 2] == 0).all()


def with_a_dead_label(cause, batch, score):
    """Label 2 of node 2 has this score, but is in no labelling that counts."""
    torch.manual_seed(0)
    problem = chain(batch, nodes=4)
    problem["emissions"][:, 2, 2] = score
    tables = problem["transitions"]
    if cause == "allowed":
        problem["allowed"] = torch.tensor([True, True, False]).repeat(3, 1)
    elif cause == "num_labels":
        problem["num_labels"] = torch.tensor([3, 3, 2, 3])
    elif cause == "mask":
        problem["mask"] = torch.tensor([True, True, False, True]).expand(batch, 4)
    elif cause == "root":
        tables[:2, 2] = problem["start"][2] = -math.inf
    elif cause == "child":
        tables[2] = -math.inf
    else:
        tables[:, 2] = {"parent": -math.inf, "low score": -1e35}[cause]
    return problem


@pytest.mark.parametrize(
    "cause", ["parent", "child", "root", "low score", "allowed", "num_labels", "mask"]
)
@pytest.mark.too_slow_to_interpret
@each_layout
def test_a_huge_score_on_a_dead_label_swallows_nothing(cause, batch, device):
    def results(score):
        problem = convert(with_a_dead_label(cause, batch, score), torch.float32, device)
        return all_results(problem, ALL_QUERIES)

    expected = results(0)
    for score in (1e9, 1e20):
        assert_results_close(results(score), expected, 1e-5)


@pytest.mark.filterwarnings("ignore::fastconvlstm.SlowPathWarning")
@pytest.mark.parametrize(
    ("name", "index"),
    [
        ("emissions", (0, 2, 2)),
        ("transitions", (2, 0)),
        pytest.param("transitions", (0, 2), marks=pytest.mark.too_slow_to_interpret),
        pytest.param("start", 2, marks=pytest.mark.too_slow_to_interpret),
        pytest.param("end", 2, marks=pytest.mark.too_slow_to_interpret),
    ],
)
@each_layout
def test_any_huge_score_that_a_sample_cannot_use_changes_nothing(name, index, batch, device):
    def results(score):
        torch.manual_seed(0)
        problem = chain(batch, nodes=4) | {"parents": None, "end": torch.randn(3).double()}
        problem["labels"][:, 1:3] = -100
        # Label 2 must follow label 0. So node 2 cannot have it either, which the way up cannot see.
        problem["transitions"][1:, 2] = -math.inf
        problem["emissions"][:, [0, 1, 3, 1], [2, 2, 2, 0]] = -math.inf
        problem[name][index] = score
        return all_results(convert(problem, torch.float32, device), ("loss", "decoded"))

    assert_results_close(results(1e20), results(0), 1e-5)


@pytest.mark.parametrize("gold", ["sets", "unknown"])
@each_layout
def test_a_huge_score_outside_the_gold_labels_leaves_their_gradient(gold, batch, device):
    def gradients(score):
        torch.manual_seed(0)
        problem = chain(batch)
        problem["emissions"][:, 1, 2] = score
        if gold == "sets":
            problem["labels"] = torch.tensor([True, True, False]).expand(batch, 3, 3)
        else:
            problem["labels"][:, 1], problem["transitions"][0, 2] = -100, -math.inf
        results = all_results(convert(problem, torch.float32, device), ["loss"])
        assert results.pop("loss").tolist() == pytest.approx([score] * batch, abs=20, rel=1e-6)
        return results

    assert_results_close(gradients(1e20), gradients(60), 1e-5)


@pytest.mark.parametrize("cause", ["scores", "labels"])
@each_layout
def test_an_impossible_sample_adds_nothing(cause, batch, device):
    problem = convert(chain(batch + 1), torch.float32, device)
    problem["emissions"][-1, 1, : 3 if cause == "scores" else 1] = -math.inf
    scores = [problem[name].requires_grad_() for name in ("emissions", "transitions", "start")]
    losses = functional.tree_crf_loss(**problem, reduction="none")
    others = {name: problem[name][:-1] for name in ("emissions", "labels")}
    expected = functional.tree_crf_loss(**problem | others, reduction="none")
    assert losses[-1] == math.inf
    torch.testing.assert_close(losses[:-1], expected)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), scores) for x in (losses, expected)))
    if cause == "scores":
        assert functional.tree_crf_log_partition(**without_labels(problem))[-1] == -math.inf
        assert (functional.tree_crf_decode(**without_labels(problem))[-1] == -1).all()


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@each_layout
def test_nan_stays_in_its_sample(poison, batch, run):
    problem = chain(batch + 1)
    expected = run(problem)
    problem["emissions"][-1, 1, 1] = poison
    got = run(problem)
    for name in ("loss", "loss by emissions", "log-partition", "marginals", "decoded"):
        torch.testing.assert_close(got[name][:-1], expected[name][:-1])
    assert not got["loss"][-1].isfinite()
    assert got["marginals"][-1].isnan().all()
    assert (got["decoded"][-1] == -1).all()


@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_a_sample_without_a_distribution_gives_no_labellings(poison, device):
    problem = without_labels(convert(chain(2), torch.float32, device))
    problem["emissions"][1, 1] = poison
    scores, best = functional.tree_crf_topk(**problem, k=2)
    for labels in (best, functional.tree_crf_sample(**problem, num_samples=2)):
        assert (labels[0] >= 0).all()
        assert (labels[1] == -1).all()
    pairs, entropy = (
        functional.tree_crf_pair_marginals(**problem),
        functional.tree_crf_entropy(**problem),
    )
    assert all(each[0].isfinite().all() for each in (scores, pairs, entropy))
    if poison == -math.inf:
        assert (scores[1] == -math.inf).all()
        assert (pairs[1] == 0).all()
        assert entropy[1] == 0
    else:
        assert all(each.isnan().all() for each in (scores[1], pairs[1, 1:], entropy[1]))


@each_layout
def test_nan_in_a_table_shows(batch, run):
    problem = chain(batch)
    problem["transitions"][1, 2] = math.nan
    got = run(problem)
    assert got["loss"].isnan().all()
    assert (got["decoded"] == -1).all()


@pytest.mark.parametrize("name", ["emissions", "transitions", "start"])
@each_layout
def test_one_huge_score_swallows_nothing(name, batch, run):
    problem = chain(batch)
    problem[name][(slice(None), 1, 0) if name == "emissions" else (0,) * problem[name].dim()] += 8e5
    got = run(problem)
    expected = all_results(convert(convert(problem, torch.float32), torch.float64))
    assert (got["marginals"] <= 1).all()
    assert (got["loss"] >= 0).all()
    for result in ("loss", "marginals"):
        torch.testing.assert_close(got[result], expected[result].float(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("node", [0, 1])
@pytest.mark.parametrize("huge", [-1e20, 1e20])
@each_layout
def test_marginals_survive_when_a_node_has_only_a_huge_score_left(node, huge, batch, run):
    def with_only_label_0(score):
        torch.manual_seed(0)
        problem = chain(batch, nodes=2, size=2) | {"start": None}
        problem["transitions"][1] += 120
        problem["emissions"][:, node] = torch.tensor([score, -math.inf])
        return run(problem)

    got, expected = with_only_label_0(huge), with_only_label_0(0)
    torch.testing.assert_close(got["log-partition"], torch.full((batch,), huge))
    for name in ("marginals", "log-partition by emissions", "log-partition by transitions"):
        torch.testing.assert_close(got[name], expected[name], rtol=0, atol=1e-4)


@pytest.mark.parametrize("low", [-1e4, -1e30, torch.finfo(torch.float32).min])
@each_layout
def test_a_very_low_score_acts_as_forbidden(low, batch, run):
    def with_constraints(value):
        torch.manual_seed(0)
        problem = chain(batch, nodes=4)
        problem["transitions"][[0, 2, 2], [1, 0, 2]] = value
        problem["emissions"][:, 1:, 1] = value
        return run(problem)

    assert_results_close(with_constraints(low), with_constraints(-math.inf), 1e-5)


@each_layout
def test_ties_go_to_the_lowest_label_root_first(batch, device):
    transitions = 1 - torch.eye(10, device=device)
    emissions = torch.zeros(batch, 3, 10, device=device)
    assert (
        functional.tree_crf_decode(emissions, transitions, [1, 2, -1]).tolist()
        == [[0, 1, 0]] * batch
    )
    assert (
        functional.tree_crf_decode(emissions, transitions, [1, -1, 1]).tolist()
        == [[1, 0, 1]] * batch
    )


def test_an_unknown_label_is_summed_out(device):
    problem = convert(chain(1), device=device)
    loss = partial(functional.tree_crf_loss, **without_labels(problem))
    each = torch.stack([loss(labels=torch.tensor([[0, x, 2]], device=device)) for x in (0, 1, 2)])
    unknown = loss(labels=torch.tensor([[0, -100, 2]], device=device))
    torch.testing.assert_close(unknown, -(-each).logsumexp(0))


@pytest.mark.parametrize("shape", [(0, 3), (2, 0), (0, 0)])
@pytest.mark.parametrize("trees", ["one", "one each", "chains"])
def test_empty_input(shape, trees, device):
    problem = convert(chain(*shape), device=device)
    if trees == "one each":
        problem["parents"] = problem["parents"].expand(shape)
    if trees == "chains":
        mask = torch.ones(shape, dtype=torch.bool, device=device)
        problem |= {"parents": None, "end": problem["start"], "mask": mask}
    results = all_results(problem, ALL_QUERIES)
    assert results.pop("top-k scores").tolist() == [[0] + [-math.inf] * 4] * shape[0]
    del results["top-k rescored"]
    assert results["marginals"].shape == (*shape, 3)
    assert results["decoded"].shape == shape
    assert all((result == 0).all() for result in results.values())
    assert functional.tree_crf_loss(**problem) == 0


def test_one_node_under_inference_mode(device):
    with torch.inference_mode():
        problem = convert(chain(2, nodes=1), device=device)
        expected = (problem["emissions"] + problem["start"]).log_softmax(2)[:, 0, 0]
        torch.testing.assert_close(functional.tree_crf_loss(**problem), -expected.mean())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_scores_give_the_float32_result(dtype, backend, device):
    nodes = 12 if backend == "triton" and device.type == "cpu" else 512
    problem = convert(chain(1, nodes), dtype, device)
    emissions = problem["emissions"].requires_grad_()
    with torch.autocast(device.type, dtype):
        loss = functional.tree_crf_loss(**problem)
    expected = functional.tree_crf_loss(**convert(problem, torch.float32))
    assert loss.dtype == torch.float32
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x, emissions) for x in (loss, expected)))


@each_layout
def test_strided_expanded_and_negated_tensors(batch, device):
    problem = chain(batch)
    problem["emissions"] = torch.randn(3, batch, 6).double().transpose(0, 1)[..., ::2]
    problem["transitions"] = problem["transitions"].T.expand(batch, 3, 3, 3)
    problem["start"] = torch._neg_view(problem["start"])
    problem["parents"] = problem["parents"].int().expand(batch, 3)
    problem["labels"] = torch.randint(3, (3, batch), dtype=torch.int16).T
    assert_matches_reference(problem, torch.float64, device)


def test_misaligned_tensors():
    memory = bytearray(1 + 4 * 18)
    emissions = torch.frombuffer(memory, dtype=torch.float32, offset=1).view(2, 3, 3)
    problem = chain(2)
    emissions.numpy()[:] = problem["emissions"].numpy()
    aligned = convert(problem, torch.float32)
    loss = functional.tree_crf_loss(**aligned | {"emissions": emissions})
    assert loss == functional.tree_crf_loss(**aligned)


def tensor(*rows):
    return torch.tensor(rows)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"labels": tensor([0, 0, 0], [0, -1, 0])}, r"labels: .*\[0, 3\).* got -1 at \[1, 1\]"),
        ({"labels": tensor([0, 0, 3], [-100, 0, 0])}, r"labels: .* got 3 at \[0, 2\]"),
        ({"labels": tensor([0, 0, 0], [-(2**63), 0, 0])}, "labels: .* got -9223"),
        (
            {"num_labels": tensor(3, 1, 3), "labels": tensor([2, 0, 2], [2, 1, 2])},
            "labels: .*count",
        ),
        ({"num_labels": tensor(3, 0, 3)}, r"num_labels: .* got 0 at \[1\]"),
        ({"num_labels": tensor(3, 4, 3)}, r"num_labels: .* got 4 at \[1\]"),
        ({"parents": tensor(-1, 2, 1)}, "parents: .*cycle through node [12]"),
        ({"parents": tensor(0, 0, 0)}, "parents: .*cycle through node 0"),
        ({"parents": tensor([-1, 0, 0], [1, 2, 0])}, "parents: .*cycle .* of sample 1"),
        ({"parents": tensor(-1, 2, 1), "mask": tensor(*[[True, True, False]] * 2)}, "cycle"),
        ({"parents": tensor(-1, 0, 3)}, r"parents: .* got 3 at \[2\]"),
        ({"parents": tensor([-1, 0, 0], [-2, 0, 2**40])}, r"parents: .* got -2 at \[1, 0\]"),
        ({"parents": tensor(-1, 0)}, r"parents: expected shape \(3,\) or \(2, 3\)"),
        ({"transitions": torch.zeros(2, 3, 3)}, "transitions: expected shape"),
        ({"edge_types": tensor(0, 0, 0)}, r"transitions: expected shape \(types"),
        (
            {"edge_types": tensor(-1, 1, 2), "transitions": torch.zeros(2, 3, 3)},
            r"edge_types: .*\[0, 2\), got 2 at \[0, 2\]",
        ),
        ({"end": torch.zeros(3)}, "end: expected None beside parents"),
        ({"parents": None, "start": torch.zeros(3, 3)}, r"start: expected shape \(3,\) "),
        ({"labels": torch.ones(2, 3, dtype=torch.bool)}, "labels: expected integers, or bool sets"),
        ({"start": torch.zeros(4)}, "start: expected shape"),
        ({"mask": torch.ones(3, dtype=torch.bool)}, "mask: expected shape"),
        ({"labels": tensor(0, 0, 0)}, "labels: expected shape"),
        ({"emissions": torch.zeros(3, 3)}, "emissions: expected shape"),
        ({"emissions": torch.zeros(2, 3, 0)}, "emissions: .* at least one label"),
    ],
)
def test_a_bad_value_is_named(changes, message, device):
    problem = convert(chain(2) | changes, torch.float32, device)

    def run_and_hear_back(function, arguments):
        function(**arguments)
        if device.type == "cuda":  # A GPU raises the error from a later call.
            torch.cuda.synchronize()
            functional.tree_crf_loss(**convert(chain(2), torch.float32, device))

    with pytest.raises(ValueError, match=message):
        run_and_hear_back(functional.tree_crf_loss, problem)
    if "labels" not in changes:
        for call in (functional.tree_crf_marginals, functional.tree_crf_decode):
            with pytest.raises(ValueError, match=message):
                run_and_hear_back(call, without_labels(problem))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("emissions", torch.zeros(2, 3, 3, dtype=torch.int64)),
        ("emissions", torch.zeros(2, 3, 3).to_sparse()),
        ("transitions", None),
        ("parents", [[-1, 0], [-1]]),
        ("parents", torch.tensor([-1.0, 0, 1])),
        ("labels", None),
        ("labels", torch.zeros(2, 3)),
        ("mask", torch.ones(2, 3)),
    ],
)
def test_a_bad_type_is_named(name, value):
    with pytest.raises(TypeError, match=f"{name}: expected"):
        functional.tree_crf_loss(**chain(2) | {name: value})


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("topk", {"k": 0}, "k: expected at least 1"),
        ("topk", {"k": 1.5}, "k: expected an int"),
        ("sample", {"num_samples": 0}, "num_samples: expected at least 1"),
        ("sample", {"num_samples": 1, "generator": 0}, "generator: expected"),
        ("score", {"labels": tensor([0, 0, 0], [0, -100, 0])}, r"labels: .* got -100 at \[1, 1\]"),
        ("score", {"labels": tensor([0, 0, 0], [0, -1, 0])}, r"labels: .* got -1 at \[1, 1\]"),
        ("score", {"labels": tensor([0, 0, 0])}, "labels: expected shape"),
        ("score", {"labels": tensor(*[[0] * 3] * 2), "parents": [1, 0, 0]}, "parents: .*cycle"),
    ],
)
def test_a_bad_argument_of_a_query_is_named(name, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(functional, f"tree_crf_{name}")(**without_labels(chain(2)) | arguments)
