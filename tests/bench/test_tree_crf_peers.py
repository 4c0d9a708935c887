import pytest

from bench.report import OURS
from bench.timing import check_agreement
from bench.tree_crf import case as cases
from bench.tree_crf import workloads
from bench.tree_crf.workloads import workload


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
    libraries = mode in (cases.TRAINING, cases.DECODING) and case.tables == "shared"
    contenders = workload("small", case, mode, libraries).contenders
    for name, build in contenders.items():
        check_agreement(build()(), contenders[OURS]()(), 1e-4, name, OURS)


@pytest.mark.parametrize("score", ["emissions", "transitions", "start"])
def test_our_gradients_of_marginals_are_held_to_float64(score, monkeypatch):
    class SlightlyOff(workloads.Ours):
        def __init__(self, tensors):
            super().__init__(tensors)
            getattr(tensors, score).register_hook(lambda gradient: gradient * 1.002)

    monkeypatch.setattr(workloads, "Ours", SlightlyOff)
    with pytest.raises(AssertionError, match="from float64's"):
        workloads.build_ours_through_marginals(cases.Case(3, 6, 4, cases.chain))
