from dataclasses import replace

import pytest
import torch

from bench.registry import LeftOutError
from bench.report import OURS
from bench.timing import check_agreement
from bench.tree_crf import case as cases
from bench.tree_crf import workloads
from bench.tree_crf.scores import STRUCTURES
from bench.tree_crf.workloads import workload
from tests.bench.peers import check_peers

SLOW_TO_COMPILE = ("compiled levels", "numba")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("mode", cases.MODES)
@pytest.mark.parametrize(
    "case",
    [
        cases.Case(3, 6, 4, cases.chain),
        cases.Case(3, 6, 4, cases.chain, "per edge"),
        cases.Case(2, 9, 3, cases.pixel_tree, "per edge"),
        cases.Case(3, 7, 2, cases.star, "per sample"),
        cases.Case(4, 9, 3, cases.random_tree, own_trees=True),
        cases.Case(4, 9, 3, cases.random_tree, "per edge", own_trees=True),
    ],
    ids=str,
)
def test_every_peer_computes_what_we_do(case, mode):
    is_published_mode = mode in (cases.TRAINING, cases.DECODING)
    small = workload("small", case, mode, every_peer=is_published_mode)
    check_peers(replace(small, tolerance=1e-4), skip=SLOW_TO_COMPILE)


@pytest.mark.parametrize("mode", [cases.TRAINING, cases.DECODING])
@pytest.mark.parametrize(
    "case",
    [
        cases.Case(16, 40, 5, cases.chain),
        cases.Case(16, 20, 3, cases.random_tree, "per edge"),
        cases.Case(2, 5, 5, cases.event_tree, "per edge"),
        cases.Case(1, 200, 5, cases.chain),
        cases.Case(16, 20, 5, cases.random_tree, own_trees=True),
    ],
    ids=str,
)
def test_numba_computes_what_we_do_in_both_layouts_and_on_two_threads(case, mode, monkeypatch):
    numba_peer = pytest.importorskip("bench.tree_crf.numba_peer")
    monkeypatch.setattr(numba_peer, "SCORES_PER_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    ours, numba = (workloads.build(each, case, mode) for each in (workloads.Ours, numba_peer.Numba))
    check_agreement(numba(), ours(), 1e-4, "numba", OURS)


@pytest.mark.parametrize(("tables", "own_trees"), [("per sample", False), ("per edge", True)])
def test_numba_refuses_the_tables_that_it_has_no_kernel_for(tables, own_trees):
    numba_peer = pytest.importorskip("bench.tree_crf.numba_peer")
    with pytest.raises(LeftOutError, match="share their tables"):
        numba_peer.Numba(cases.Case(8, 4, 3, cases.star, tables, own_trees).tensors(False))


@pytest.mark.parametrize("mode", [cases.TRAINING, cases.DECODING, cases.MARGINALS])
@pytest.mark.parametrize("unknown_share", [0.0, 0.4])
@pytest.mark.parametrize("structure", STRUCTURES)
def test_structured_scores_have_allowed_labels_and_a_peer_that_is_right(
    structure, unknown_share, mode
):
    own_trees = bool(unknown_share)
    case = cases.Case(
        3, 20, 7, cases.random_tree if own_trees else cases.chain, "shared", own_trees
    )
    case = replace(case, structure=structure, unknown_share=unknown_share)
    assert (case.tensors(False).labels == cases.UNKNOWN).sum() == 60 * unknown_share
    check_peers(workload("small", case, mode).without(lambda peer: True))


@pytest.mark.parametrize("score", ["emissions", "transitions", "start"])
def test_our_gradients_of_marginals_are_held_to_float64(score, monkeypatch):
    class SlightlyOff(workloads.Ours):
        def __init__(self, tensors):
            super().__init__(tensors)
            getattr(tensors, score).register_hook(lambda gradient: gradient * 1.002)

    monkeypatch.setattr(workloads, "Ours", SlightlyOff)
    with pytest.raises(AssertionError, match="from float64's"):
        workloads.build_ours_through_marginals(cases.Case(3, 6, 4, cases.chain))
