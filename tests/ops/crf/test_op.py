"""The registered ops, and how they work with the rest of torch."""

import pytest
import torch

import fastconvlstm
from fastconvlstm import functional
from fastconvlstm.ops.crf.problem import Problem
from tests.ops.crf.cases import (
    SCORES,
    all_results,
    assert_results_close,
    convert,
    random_problem,
    without_labels,
)

OPS = torch.ops.fastconvlstm
kernel_backends = pytest.mark.parametrize("backend", ["cpu", "triton"], indirect=True)


def small_problem(batch=2, dtype=torch.float64, **features):
    plain = {"scale": 1, "forbidden": 0, "unknown": 0.3, "counts": False, "masked": False}
    problem = random_problem(0, batch, 3, 2, dtype, **plain | features)
    return problem | {"start": torch.randn(2, dtype=dtype)}


@pytest.mark.parametrize("name", ["loss", "log_partition", "marginals"])
def test_first_and_second_derivatives(name):
    problem = small_problem() if name == "loss" else without_labels(small_problem())
    function = getattr(functional, f"tree_crf_{name}")

    def of_scores(*scores):
        return function(**problem | dict(zip(SCORES, scores, strict=True)))

    scores = [problem[name].requires_grad_() for name in SCORES]
    assert torch.autograd.gradcheck(of_scores, scores, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(of_scores, scores)


def test_second_derivatives_are_finite_under_constraints():
    problem = random_problem(3, 6, 5, 3, forbidden=0.3, masked=True, scale=1)
    emissions = problem["emissions"].requires_grad_()
    (first,) = torch.autograd.grad(
        functional.tree_crf_loss(**problem), emissions, create_graph=True
    )
    (second,) = torch.autograd.grad(first.square().sum(), emissions)
    assert second.isfinite().all()
    assert second.abs().sum() > 0


@pytest.mark.parametrize("trained", SCORES)
def test_one_score_is_trained_alone_and_twice(trained, device):
    problem = convert(small_problem(), device=device)
    with fastconvlstm.backend("reference"):
        everything = {name: problem[name].clone().requires_grad_() for name in SCORES}
        functional.tree_crf_loss(**problem | everything).backward()
    problem[trained].requires_grad_()
    losses = functional.tree_crf_loss(**problem, reduction="none")
    losses /= 2 * len(losses)
    for _ in range(2):
        losses.sum().backward(retain_graph=True)
    torch.testing.assert_close(problem[trained].grad, everything[trained].grad)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_reduction_is_that_of_the_losses(reduction, device):
    problem = convert(small_problem(3), device=device)
    scores = [problem[name].requires_grad_() for name in SCORES]
    got = functional.tree_crf_loss(**problem, reduction=reduction)
    expected = getattr(functional.tree_crf_loss(**problem, reduction="none"), reduction)()
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(*(torch.autograd.grad(3 * x, scores) for x in (got, expected)))


def test_marginals_may_be_changed_in_place_and_differentiated_twice(device):
    problem = without_labels(convert(small_problem(), device=device))
    emissions = problem["emissions"].requires_grad_()
    with fastconvlstm.backend("reference"):
        (expected,) = torch.autograd.grad(
            functional.tree_crf_marginals(**problem)[..., 0].sum(), emissions
        )
    marginals = functional.tree_crf_marginals(**problem).mul_(0.5)
    for _ in range(2):
        marginals[..., 0].sum().backward(retain_graph=True)
    torch.testing.assert_close(emissions.grad, expected)


def test_saved_tensors_may_come_back_with_other_strides(device):
    def spread_out(tensor):
        return torch.stack([tensor, tensor], -1)[..., 0]

    problem = convert(small_problem(), device=device)
    expected = all_results(problem)
    with torch.autograd.graph.saved_tensors_hooks(torch.detach, spread_out):
        assert_results_close(all_results(problem), expected, 1e-12)


def test_per_sample_gradients_by_vmap():
    problem = small_problem(own_trees=False, table_axes=2)
    emissions, transitions, parents = (problem[x] for x in ("emissions", "transitions", "parents"))

    def loss(table, scores, labels):
        return functional.tree_crf_loss(scores[None], table, parents, labels[None])

    found = torch.vmap(torch.func.grad(loss), (None, 0, 0))(
        transitions, emissions, problem["labels"]
    )
    transitions.requires_grad_()
    for sample, gradient in enumerate(found):
        own = loss(transitions, emissions[sample], problem["labels"][sample])
        torch.testing.assert_close(gradient, torch.autograd.grad(own, transitions)[0])


@kernel_backends
def test_the_ops_pass_opcheck(backend, device):
    problem = Problem(**convert(small_problem(1), device=device))
    for score in problem[:3]:
        score.requires_grad_()
    unlabelled = problem._replace(labels=None)
    # The saved tensor has padding, whose contents two runs need not agree on.
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    torch.library.opcheck(
        OPS.tree_crf.default, (*problem, backend, True, "mean"), test_utils=checks
    )
    torch.library.opcheck(
        OPS.tree_crf_marginals.default, (*unlabelled, backend, True), test_utils=checks
    )
    torch.library.opcheck(OPS.tree_crf_decode.default, (*unlabelled, backend), test_utils=checks)


@pytest.mark.parametrize("own_trees", [False, True])
def test_one_whole_graph_serves_every_batch_size(own_trees, monkeypatch):
    problems = [
        small_problem(batch, torch.float32, own_trees=own_trees, table_axes=3) for batch in (5, 21)
    ]
    expected = [all_results(problem) for problem in problems]
    torch.compiler.reset()
    for name in ("loss", "log_partition", "marginals", "decode"):
        function = getattr(functional, f"tree_crf_{name}")
        compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
        monkeypatch.setattr(functional, f"tree_crf_{name}", compiled)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for problem, results in zip(problems, expected, strict=True):
            assert_results_close(all_results(problem), results, 1e-6)


def test_a_trace_is_refused():
    def total(emissions, parents):
        return functional.tree_crf_log_partition(emissions, torch.eye(2), parents)

    with pytest.raises(RuntimeError, match="cannot be traced"), pytest.warns(Warning):  # noqa: PT030
        torch.jit.trace(total, (torch.zeros(1, 2, 2), torch.tensor([-1, 0])))


@kernel_backends
def test_direct_calls_are_checked(backend, device):
    problem = Problem(**convert(small_problem(), device=device))
    values, saved = OPS.tree_crf(*problem, backend, True, "none")
    unlabelled, wanted = problem._replace(labels=None), [True] * 3
    kept = OPS.tree_crf_marginals(*unlabelled, backend, True)[1]

    def forward(problem=problem, backend=backend, reduction="none"):
        OPS.tree_crf(*problem, backend, True, reduction)

    def backward(saved=saved, values=values, wanted=wanted):
        OPS.tree_crf_backward(*problem, backend, saved, values, wanted, "none")

    calls = {
        "backend": lambda: forward(backend="reference"),
        "reduction": lambda: forward(reduction="max"),
        "transitions": lambda: forward(problem._replace(transitions=values)),
        "start": lambda: forward(problem._replace(start=values.float())),
        "labels": lambda: OPS.tree_crf_decode(*problem, backend),
        "saved": lambda: backward(saved=saved[1:]),
        "grad_values": lambda: backward(values=values[1:]),
        "wanted": lambda: backward(wanted=[True]),
        "grad_marginals": lambda: OPS.tree_crf_marginals_backward(
            *unlabelled, backend, kept, values, wanted
        ),
    }
    for name, call in calls.items():
        with pytest.raises((TypeError, ValueError), match=f"{name}: expected"):
            call()


@kernel_backends
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_backward_pass_on_garbage_stays_in_bounds(backend, device):
    problem = Problem(**convert(small_problem(), device=device))
    values, saved = OPS.tree_crf(*problem, backend, True, "none")
    unlabelled = problem._replace(labels=None)
    marginals, kept = OPS.tree_crf_marginals(*unlabelled, backend, True)
    for bound in (4, 2**62):
        saved.view(torch.int64).random_(-bound, bound)
        gradients = OPS.tree_crf_backward(*problem, backend, saved, values, [True] * 3, "none")
        kept.view(torch.int64).random_(-bound, bound)
        gradients += OPS.tree_crf_marginals_backward(
            *unlabelled, backend, kept, marginals, [True] * 3
        )
        assert [gradient.shape for gradient in gradients] == [x.shape for x in problem[:3]] * 2
