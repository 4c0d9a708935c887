"""The Triton kernels against the reference: in the interpreter, or on a card if there is one."""

import math

import pytest
import torch

pytest.importorskip("triton")

import fastconvlstm
from fastconvlstm import functional
from fastconvlstm.ops.crf import triton as kernels
from fastconvlstm.ops.crf.problem import Problem
from fastconvlstm.ops.crf.triton import faults, launches, plans, trial
from fastconvlstm.ops.gpu import first_use
from tests.ops.crf import cases
from tests.ops.crf.triton.calls import DEVICE, PLAIN, check, walking

each_walker = pytest.mark.parametrize("walkers", ["warp", "level"])


@each_walker
@pytest.mark.parametrize("seed", range(40 if DEVICE == "cuda" else 2))
def test_random_problems(walkers, seed):
    check(walkers, (2, 4, 3), (torch.float32, torch.float64)[seed % 2], seed=seed)


@pytest.mark.parametrize("features", [{"own_trees": True}, {"chain": True, "edge_types": True}])
def test_small_tiles_cover_a_problem(features, monkeypatch):
    def in_small_tiles(form, max_product):
        usual = plans.plan_kernels(form, max_product)
        small = usual._make(plan._replace(rows=2, block=2, chunk=2) for plan in usual)
        return small._replace(
            by_level=small.by_level._replace(labels=2),
            pairs_by_table=small.pairs_by_table._replace(labels=2),
        )

    monkeypatch.setattr(launches, "plan_kernels", in_small_tiles)
    check("level", (2, 5, 3), queries=("loss", "decoded"), **PLAIN | features)


def test_each_tree_picks_its_walker(monkeypatch):
    monkeypatch.setattr(plans, "LEAST_LEVEL_WIDTH", 2)
    problem = cases.random_problem(0, 2, 4, 2, **PLAIN | {"masked": False, "forbidden": 0})
    problem["parents"] = torch.tensor([[-1, 0, 1, 2], [3, 3, 3, -1]])
    with walking("both"), fastconvlstm.explain() as routes:
        cases.assert_matches_reference(problem, device=DEVICE, queries=("loss",))
    assert routes[-1].algorithm == "a warp for each sample, or on wide trees level by level"


@each_walker
def test_the_only_path_may_be_a_distant_one(walkers):
    """Labels never fall, the leaf must have the lowest, and the emissions favour the highest."""
    emissions = torch.tensor([0.25, 200.5, 1e4]).repeat(1, 3, 1)
    emissions[0, 0, 1:] = -math.inf
    transitions = torch.randn(3, 3).masked_fill(torch.ones(3, 3).tril(-1).bool(), -math.inf)
    problem = {
        "emissions": emissions,
        "transitions": transitions,
        "parents": torch.tensor([1, 2, -1]),
    }
    with walking(walkers):
        found = cases.all_results(
            cases.convert(problem, device=DEVICE), ["log-partition", "decoded"]
        )
    assert found["log-partition"].item() == pytest.approx(
        0.75 + 2 * transitions[0, 0].item(), abs=1e-6
    )
    assert found["decoded"].tolist() == [[0, 0, 0]]
    weight = found["log-partition by emissions"][0, 0, 0].item()
    expected = torch.zeros(3, 3)
    expected[0, 0] = 2 * weight
    torch.testing.assert_close(found["log-partition by transitions"].cpu(), expected)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("parents", [[-1, 0], [-1, 2**40]], r"a node in \[0, 2\), got 1099511627776 at \[1, 1\]"),
        ("parents", [[-1, 0], [1, 0]], "a cycle through node [01] of sample 1"),
        ("labels", [[0, 1], [-1, 7]], r"a label in \[0, 2\).* got -1 at \[1, 0\]"),
        ("edge_types", [[9, 0], [0, 1]], r"a type in \[0, 1\), got 1 at \[1, 1\]"),
        ("num_labels", [2, 3], r"counts in \[1, 2\], got 3 at \[1\]"),
    ],
)
def test_a_bad_index_gives_nan_and_then_an_error(name, value, message, monkeypatch):
    scores = torch.zeros(2, 2, 2, device=DEVICE), torch.zeros(1, 2, 2, device=DEVICE)
    monkeypatch.setattr(faults.record_of(scores[0].device), "is_deferred", True)
    good = {"parents": [-1, 0], "labels": [[0, 1], [1, 0]], "edge_types": [0, 0]}

    def losses(**changes):
        given = {key: torch.tensor(indices) for key, indices in (good | changes).items()}
        return functional.tree_crf_loss(*scores, **given, reduction="none").tolist()

    with walking("warp"):
        first, second = losses(**{name: value})
        assert math.isnan(second)
        assert math.isnan(first) if name == "num_labels" else first == pytest.approx(math.log(4))
        with pytest.raises(ValueError, match=f"{name}: expected .*{message}.* earlier call"):
            losses()
        assert losses() == pytest.approx([math.log(4)] * 2)


def test_a_cycle_leaves_no_label_and_no_marginal(monkeypatch):
    monkeypatch.setattr(faults.FaultRecord, "take", lambda record: None)
    scores = torch.zeros(2, 2, 2, device=DEVICE), torch.zeros(2, 2, device=DEVICE)
    with walking("warp"):
        marginals = functional.tree_crf_marginals(*scores, [[-1, 0], [1, 0]])
        decoded = functional.tree_crf_decode(*scores, [[-1, 0], [1, 0]])
    assert (marginals[0] == 0.5).all()
    assert marginals[1].isnan().all()
    assert decoded.tolist() == [[0, 0], [-1, -1]]
    monkeypatch.undo()
    assert "cycle" in faults.record_of(marginals.device).take()


def test_too_many_nodes_are_refused_at_once():
    emissions = torch.empty(2**15, 2**15, 1, device="meta")
    with pytest.raises(ValueError, match="emissions: expected at most"):
        kernels.decode(Problem(emissions, emissions[0, :1]), emissions)


def test_a_configuration_is_checked_when_first_used(monkeypatch):
    monkeypatch.setattr(first_use, "_passed", set())
    monkeypatch.setattr(first_use, "CHECKED_DEVICE", DEVICE)
    monkeypatch.setattr(first_use, "_name_card", str)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    scores = torch.zeros(1, 1, 2, device=DEVICE), torch.zeros(2, 2, device=DEVICE)

    def spoil(self, result, marginals=launches.Launches.marginals):
        marginals(self, result)
        result *= 1.001

    monkeypatch.setattr(launches.Launches, "marginals", spoil)
    with walking("warp"):
        functional.tree_crf_decode(*scores, None)
        with pytest.raises(RuntimeError, match="wrong result of marginals"):
            functional.tree_crf_marginals(*scores, None)


@pytest.mark.parametrize("seed", range(40))
def test_the_trial_problem_is_valid_and_feasible(seed):
    problem = cases.as_problem(cases.random_extended_problem(seed, 3, 4, (1, 2, 3, 9)[seed % 4]))
    small = trial.make_like(problem, is_wide=seed % 3 == 0)
    assert plans.form_of(small) == plans.form_of(problem)
    with fastconvlstm.backend("reference"):
        assert cases.op.value(small).isfinite().all()
