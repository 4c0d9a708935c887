"""What only a card can show: large problems, CUDA graphs, and that the host never waits."""

import pytest
import torch

pytest.importorskip("triton")

import fastconvlstm
from fastconvlstm import functional
from tests.ops.crf import cases
from tests.ops.crf.triton.calls import PLAIN, check

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("scale", [1, 30])
@pytest.mark.parametrize(
    ("walkers", "shape", "features"),
    [
        ("warp", (300, 80, 17), {"own_trees": True}),
        ("warp", (8, 2000, 9), {"chain": True, "constraints": True}),
        ("both", (64, 3000, 2), {"table_axes": 3}),
        ("level", (40, 60, 64), {"chain": True}),
        ("level", (20, 50, 130), {"table_axes": 3}),
    ],
)
def test_large_problems(walkers, shape, features, scale, seed):
    features = PLAIN | features | {"scale": scale, "forbidden": 0}
    check(walkers, shape, queries=("loss", "log-partition"), seed=seed, **features)


@pytest.mark.parametrize("size", [17, 64])
def test_a_call_never_waits_for_the_device(size):
    problem = cases.random_problem(0, 4, 9, size, torch.float32, **PLAIN)
    scores = {name: problem[name].cuda().requires_grad_() for name in ("emissions", "transitions")}
    indices = {"parents": problem["parents"].tolist(), "mask": problem["mask"]}

    def call():
        functional.tree_crf_loss(**scores, **indices, labels=problem["labels"]).backward()
        for name in ("marginals", "pair_marginals", "decode"):
            getattr(functional, f"tree_crf_{name}")(**scores, **indices)

    call()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with fastconvlstm.explain() as routes:
            call()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert {route.backend for route in routes} == {"triton"}


@pytest.mark.parametrize("size", [4, 40])
def test_a_cuda_graph_takes_new_trees_and_reports_a_bad_one(size):
    emissions, transitions = torch.randn(2, 3, size).cuda(), torch.randn(size, size).cuda()
    parents = torch.tensor([[-1, 0, 0], [-1, 0, 1]]).cuda()

    def log_partition():
        return functional.tree_crf_log_partition(emissions, transitions, parents)

    log_partition()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = log_partition()
    parents[0] = torch.tensor([2, 2, -1])
    expected = log_partition()
    parents[1, 0] = 2
    graph.replay()
    torch.testing.assert_close(found[0], expected[0])
    assert found[1].isnan()
    with pytest.raises(ValueError, match=r"cycle .* of sample 1"):
        log_partition()
