"""The Triton kernels' tiles, and their compilation for real cards."""

import pytest
import torch

import fastconvlstm
from fastconvlstm.ops.crf import passes
from fastconvlstm.ops.crf.problem import Problem
from tests.ahead_of_time import SMALL_SHARED_BYTES, compile_for
from tests.ops.crf.cases import assert_matches_reference, convert, random_problem

pytest.importorskip("triton")
launches = passes.load_backend("triton")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize(
    ("tile", "nodes", "size", "table_axes"),
    [(16, 9, 2, 2), (32, 5, 3, 3), (32, 2, 5, 4)],
)
def test_triton_tiles_cover_a_problem(tile, nodes, size, table_axes, monkeypatch):
    monkeypatch.setattr(launches, "TILE", tile)
    monkeypatch.setattr(launches, "PROGRAMS", 3)
    problem = random_problem(size, 2, nodes, size, table_axes=table_axes, forbidden=0.05)
    with fastconvlstm.backend("triton"):
        assert_matches_reference(problem, device=DEVICE)


def test_triton_marks_bad_samples_where_it_cannot_raise(monkeypatch):
    monkeypatch.setattr(launches._Runs, "are_valid", lambda runs: True)
    monkeypatch.setattr(launches, "TILE", 8)
    parents = [[-1, 0, 0], [-1, 2, 1], [-1, 0, 2**40]]
    scores = torch.zeros(3, 3, 2, device=DEVICE), torch.zeros(2, 2, device=DEVICE)
    with fastconvlstm.backend("triton"), monkeypatch.context() as patch:
        patch.setattr(passes, "allocate_like", torch.zeros_like)
        marginals = fastconvlstm.functional.tree_crf_marginals(*scores, parents)
        decoded = fastconvlstm.functional.tree_crf_decode(*scores, parents)
    assert (marginals[0] == 0.5).all()
    assert marginals[1:].isnan().all()
    assert decoded.tolist() == [[0] * 3, [-1] * 3, [-1] * 3]


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("batch", "nodes", "size"), [(64, 3000, 2), (300, 80, 17), (8, 50, 130)])
def test_large_problems_on_a_gpu(batch, nodes, size, seed):
    assert_matches_reference(random_problem(seed, batch, nodes, size, forbidden=0), device="cuda")


@pytest.mark.gpu
def test_a_cuda_graph_on_a_gpu_marks_bad_samples():
    emissions, transitions = torch.randn(2, 3, 4).cuda(), torch.randn(4, 4).cuda()
    parents = torch.tensor([[-1, 0, 0], [-1, 0, 1]]).cuda()
    expected = fastconvlstm.functional.tree_crf_log_partition(emissions, transitions, parents)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = fastconvlstm.functional.tree_crf_log_partition(emissions, transitions, parents)
    parents[1, 0] = 2
    graph.replay()
    torch.testing.assert_close(found[0], expected[0])
    assert found[1].isnan()


def launch_all():
    """Each feature once, and the smallest and the largest tiles."""
    for size, dtype, table_axes, full in [
        (2, torch.float32, 3, False),
        (17, torch.float64, 4, True),
        (128, torch.float32, 2, True),
    ]:
        features = {"table_axes": table_axes, "own_trees": full, "masked": full, "counts": full}
        for nodes in (3, 16):
            fields = random_problem(0, 2, nodes, size, dtype, start=None, **features)
            fields["start"] = fields["emissions"][0] if full else None
            problem = Problem(**convert(fields, device="meta"))
            values, saved = passes.forward(problem, "triton", True, "none")
            passes.backward(problem, "triton", saved, values, [True] * 3, "none")
            if size == 2:
                passes.marginals(problem._replace(labels=None), "triton", False)
            if size != 17:
                passes.decode(problem._replace(labels=None), "triton")


def test_compiled_triton_kernels_fit_real_cards():
    kernels = compile_for([80, 90], launch_all)
    names = {"prepare", "upward", "finish", "downward", "sum_pairs", "backtrack"}
    assert {kernel.name for kernel in kernels} == names
    for kernel in kernels:
        assert kernel.spilled_bytes == 0, kernel
        assert kernel.shared_bytes <= SMALL_SHARED_BYTES, kernel
        if kernel.name in ("upward", "downward", "backtrack"):
            # These read what their own threads wrote, so no load may take the read-only path.
            assert "ld.global.nc" not in kernel.ptx, kernel
