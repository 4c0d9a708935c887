"""Every kernel and dtype as compiled code: on the emulator, or on a card if there is one."""

import pytest
import torch

pytest.importorskip("triton")

import fastconvlstm
from fastconvlstm.ops.gpu import launch
from tests.ops.crf import cases
from tests.ops.crf.triton.calls import DEVICE, PLAIN, QUERIES, check, walking

pytestmark = pytest.mark.skipif(launch.INTERPRETED, reason="`make test-emulated` runs these")
TRAINING = ("loss", "decoded")
EVERY_FEATURE = dict.fromkeys(("chain", "edge_types", "constraints", "label_sets"), True)


@pytest.mark.parametrize(
    ("walkers", "shape", "dtype", "queries", "features"),
    [
        ("warp", (3, 6, 17), torch.float32, QUERIES, {"own_trees": True, "counts": True}),
        ("warp", (2, 5, 3), torch.float64, TRAINING, EVERY_FEATURE),
        ("both", (2, 40, 2), torch.float32, TRAINING, {"table_axes": 3, "seed": 3}),
        ("level", (9, 4, 40), torch.float32, TRAINING, {"table_axes": 3}),
        ("level", (2, 3, 70), torch.float32, ("loss", "samples"), {"table_axes": 4}),
        ("level", (3, 4, 5), torch.float64, TRAINING, {"own_trees": True, "edge_types": True}),
    ],
)
def test_a_family_of_kernels(walkers, shape, dtype, queries, features):
    check(walkers, shape, dtype, queries, **PLAIN | features)


@pytest.mark.parametrize(("walkers", "size"), [("warp", 17), ("level", 40)])
def test_huge_scores_on_dead_labels(walkers, size):
    problem = cases.random_problem(
        0, 2, 5, size, **PLAIN | {"scale": 1, "forbidden": 0, "masked": False}
    )
    problem["transitions"][:, 1] = -torch.inf
    problem["emissions"][:, problem["parents"] < 0, 1] = -torch.inf
    problem["labels"][:] = torch.tensor([0, -100, -100, 2, -100])
    with fastconvlstm.backend("reference"):
        expected = cases.all_results(problem, TRAINING)
    problem["emissions"][:, problem["parents"] >= 0, 1] = problem["transitions"][1, 0] = 1e20
    with walking(walkers):
        got = cases.all_results(cases.convert(problem, torch.float32, DEVICE), TRAINING)
    cases.assert_results_close(got, expected, 1e-5)
