"""The registered ops, and how they work with the rest of torch."""

import contextlib

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import fastconvlstm
from fastconvlstm import functional
from fastconvlstm.ops.crf import definitions, route
from tests.agreement import with_gradients
from tests.ops.crf.cases import (
    all_results,
    as_problem,
    assert_results_close,
    convert,
    random_extended_problem,
    random_problem,
    without_labels,
)

OPS = torch.ops.fastconvlstm
SCORES = ("emissions", "transitions", "start")
SUMS = ("log_partition", "marginals", "pair_marginals", "entropy")
kernel_backends = pytest.mark.parametrize("backend", ["cpu", "triton"], indirect=True)


def small_problem(batch=2, dtype=torch.float64, **features):
    plain = {"scale": 1, "forbidden": 0, "unknown": 0.3, "counts": False, "masked": False}
    problem = random_problem(0, batch, 3, 2, dtype, **plain | features)
    return problem | {"start": torch.randn(2, dtype=dtype)}


@pytest.mark.parametrize("name", ["loss", *SUMS])
def test_first_and_second_derivatives(name):
    problem = small_problem() if name == "loss" else without_labels(small_problem())
    function = getattr(functional, f"tree_crf_{name}")

    def of_scores(*scores):
        return function(**problem | dict(zip(SCORES, scores, strict=True)))

    scores = [problem[name].requires_grad_() for name in SCORES]
    assert torch.autograd.gradcheck(of_scores, scores, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(of_scores, scores)


@pytest.mark.parametrize("name", ["loss", "entropy"])
def test_second_derivatives_are_finite_under_constraints(name):
    problem = random_problem(3, 6, 5, 3, forbidden=0.3, masked=True, scale=1)
    emissions = problem["emissions"].requires_grad_()
    arguments = problem if name == "loss" else without_labels(problem)
    total = getattr(functional, f"tree_crf_{name}")(**arguments).sum()
    (first,) = torch.autograd.grad(total, emissions, create_graph=True)
    (second,) = torch.autograd.grad(first.square().sum(), emissions)
    assert second.isfinite().all()
    assert second.abs().sum() > 0


@pytest.mark.too_slow_to_interpret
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


@pytest.mark.too_slow_to_interpret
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


def test_vmap_maps_over_the_masks_of_chains():
    emissions, transitions = torch.randn(3, 5, 2), torch.randn(2, 2)
    labels, mask = torch.randint(2, (3, 5)), torch.rand(3, 5) < 0.6

    def losses(emissions, labels, mask):
        return functional.tree_crf_loss(
            emissions, transitions, None, labels, end=transitions[0], mask=mask, reduction="none"
        )

    found = torch.vmap(losses)(emissions[:, None], labels[:, None], mask[:, None])
    torch.testing.assert_close(found[:, 0], losses(emissions, labels, mask))


@kernel_backends
def test_batched_gradients_are_those_found_one_by_one(backend, device):
    problem = without_labels(convert(small_problem(1), device=device))

    def total(emissions):
        return functional.tree_crf_log_partition(**problem | {"emissions": emissions})

    for derive in (torch.autograd.functional.jacobian, torch.autograd.functional.hessian):
        torch.testing.assert_close(
            *(derive(total, problem["emissions"], vectorize=each) for each in (True, False))
        )


@pytest.mark.too_slow_to_interpret
def test_a_gradient_penalty_on_an_l1_loss(device):
    """The derivative of sign() is a ZeroTensor, which has no memory, and cat slices it."""
    problem = without_labels(convert(small_problem(), device=device))
    emissions = problem["emissions"].requires_grad_()

    def penalty_gradient():
        both = torch.cat([functional.tree_crf_marginals(**problem) for _ in range(2)])
        (first,) = torch.autograd.grad((both - 0.5).abs().sum(), emissions, create_graph=True)
        return torch.autograd.grad(first.square().sum(), emissions)

    with fastconvlstm.backend("reference"):
        expected = penalty_gradient()
    torch.testing.assert_close(penalty_gradient(), expected)


@pytest.mark.parametrize("kernel", ["entropy", "entropy_backward", "topk", "sample"])
def test_the_reference_stands_in_for_a_missing_kernel_and_says_so(kernel, monkeypatch):
    problem = random_extended_problem(1, 2, 4, 3)
    queries = ("entropy", "top-k", "samples")
    with fastconvlstm.backend("reference"):
        expected = all_results(problem, queries)
    for name in (kernel, f"{kernel}_backward"):
        monkeypatch.delattr(route.load_backend("cpu"), name, raising=False)
    # The mode sends the calls through the dispatcher.
    for watcher in (contextlib.nullcontext(), FlopCounterMode(display=False)):
        with fastconvlstm.explain() as routes, watcher:
            assert_results_close(all_results(problem, queries), expected, 1e-12)
        assert f"the cpu back end has no {kernel} kernel" in [each.fallback for each in routes]


def op_arguments(backend, device, labelled=False, **options):
    problem = convert(small_problem(), device=device)
    operands = as_problem(problem if labelled else without_labels(problem))[:-1]
    return definitions.Operands(*operands), definitions.Options(backend, **options)


@pytest.mark.parametrize("name", ["", *SUMS[1:], "decode", "topk", "sample"])
def test_the_ops_pass_opcheck(name):
    operands, options = op_arguments("cpu", "cpu", labelled=not name, k=2)
    noise = [torch.rand(2, 4, 3).double()] if name == "sample" else []
    op = getattr(OPS, "_".join(filter(None, ["tree_crf", name, "forward"]))).default
    # The saved tensor has padding, whose contents two runs need not agree on.
    checks = ("test_schema", "test_faketensor")
    torch.library.opcheck(op, (*operands, *noise, *options, True, ""), test_utils=checks)


@pytest.mark.parametrize("chain", [False, True])
def test_one_whole_graph_serves_every_size(chain):
    def everything(emissions, transitions, labels, **others):
        arguments = emissions, transitions, others.pop("parents")
        scores, best = functional.tree_crf_topk(*arguments, 2, **others)
        return (
            functional.tree_crf_loss(*arguments, labels, **others),
            *(getattr(functional, f"tree_crf_{name}")(*arguments, **others) for name in SUMS),
            functional.tree_crf_score(*arguments, best, **others),
            scores,
            functional.tree_crf_decode(*arguments, **others),
            functional.tree_crf_sample(*arguments, 2, **others),
        )

    def run(function, problem):
        torch.manual_seed(0)
        results = function(**problem)
        return results, with_gradients(results[:6], problem["emissions"], problem["transitions"])[1]

    features = {"chain": chain, "edge_types": True, "constraints": False, "label_sets": chain}
    features |= {"own_trees": True, "masked": True, "counts": False, "forbidden": 0, "start": None}
    torch.compiler.reset()
    compiled = torch.compile(everything, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for batch, nodes in ((5, 7), (21, 9)):
            problem = random_extended_problem(0, batch, nodes, 4, **features)
            problem["emissions"].requires_grad_()
            problem["transitions"] = torch.randn(10, 4, 4, dtype=torch.float64, requires_grad=True)
            torch.testing.assert_close(run(compiled, problem), run(everything, problem))


@pytest.mark.torchscript
def test_a_trace_is_refused():
    def total(emissions, parents):
        return functional.tree_crf_log_partition(emissions, torch.eye(2), parents)

    with pytest.raises(RuntimeError, match="cannot be traced"), pytest.warns(Warning):  # noqa: PT030
        torch.jit.trace(total, (torch.zeros(1, 2, 2), torch.tensor([-1, 0])))


def test_direct_calls_of_the_ops_are_checked():
    operands, options = op_arguments("cpu", "cpu", labelled=True)
    unlabelled, wrong = operands._replace(labels=None), torch.zeros(5).double()
    calls = {
        "backend": (OPS.tree_crf_forward, operands, options._replace(backend="reference")),
        "reduction": (
            OPS.tree_crf_marginals_forward,
            unlabelled,
            options._replace(reduction="sum"),
        ),
        "reverse": (OPS.tree_crf_forward, operands._replace(parents=None), ("cpu", "sum", 1, True)),
        "transitions": (OPS.tree_crf_forward, operands._replace(transitions=wrong), options),
        "labels": (OPS.tree_crf_decode_forward, operands, options),
        "k": (OPS.tree_crf_topk_forward, unlabelled, options._replace(k=0)),
        "noise": (OPS.tree_crf_sample_forward, (*unlabelled, wrong), options),
    }
    for name, (op, tensors, others) in calls.items():
        with pytest.raises(ValueError, match=f"{name}: expected"):
            op(*tensors, *others, True, "")


@kernel_backends
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_backward_pass_on_garbage_stays_in_bounds(backend, device):
    operands, options = op_arguments(backend, device, labelled=True)
    result, saved = OPS.tree_crf_forward(*operands, *options, True, "")
    arguments = *operands, *options, saved, result, [True] * 4, ""
    for bound in (4, 2**62):
        saved.view(torch.int64).random_(-bound, bound)
        gradients = OPS.tree_crf_backward(*arguments)
        assert [each.shape for each in gradients[:3]] == [each.shape for each in operands[:3]]


def test_indices_on_the_host_reach_another_device_unread():
    emissions, mask = torch.zeros(2, 3, 4, device="meta"), torch.ones(2, 3, dtype=torch.int64)
    arguments = {"emissions": emissions, "transitions": emissions.new_zeros(1, 4, 4), "mask": mask}
    arguments |= {"parents": [-1, 0, 0], "num_labels": [4] * 3, "edge_types": mask, "labels": mask}
    assert {each.device.type for each in as_problem(arguments) if torch.is_tensor(each)} == {"meta"}
    assert functional.tree_crf_score(**arguments).is_meta
