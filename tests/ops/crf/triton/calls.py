"""Problems and settings that the tests of the Triton kernels share."""

import contextlib
from unittest import mock

import torch

import fastconvlstm
from fastconvlstm.ops.crf import triton as kernels
from fastconvlstm.ops.crf.triton import plans
from tests.ops.crf import cases

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
QUERIES = ("loss", "marginals", "pair marginals", "decoded", "samples")
WALKERS = {"warp": plans.WARP_ALONE, "level": plans.LEVEL_ALONE, "both": plans.BOTH}
# One shared tree and table. Scores so far apart make some sums distant, and leave others ordinary.
PLAIN = {
    **dict.fromkeys(("chain", "edge_types", "constraints", "label_sets"), False),
    **{"own_trees": False, "table_axes": 2, "counts": False, "masked": True},
    **{"scale": 30, "forbidden": 0.1, "unknown": 0.1},
}


@contextlib.contextmanager
def walking(name):
    """Forces the Triton back end, and the kernels that pass its messages."""
    choice = mock.patch.object(kernels, "choose_walkers", return_value=WALKERS[name])
    with fastconvlstm.backend("triton"), choice:
        yield


def check(walkers, shape, dtype=torch.float32, queries=QUERIES, seed=1, **features):
    """A random problem of that (batch, nodes, labels) gives the reference's results."""
    problem = cases.random_extended_problem(seed, *shape, dtype, **features)
    with walking(walkers):
        cases.assert_matches_reference(
            cases.convert(problem, torch.float64), dtype, DEVICE, queries
        )
