import copy
import math
import pickle

import pytest
import torch

from fastconvlstm import TreeCRF, functional

PARENTS = [2, 2, -1, 0]


def randomised(crf):
    for parameter in crf.parameters():
        torch.nn.init.normal_(parameter)
    return crf


@pytest.mark.parametrize(
    ("arguments", "shared", "shapes"),
    [
        ((3,), None, {"transitions": (3, 3), "start": (3,)}),
        ((3, PARENTS), None, {"transitions": (4, 3, 3), "start": (4, 3), "parents": (4,)}),
        ((3, PARENTS), True, {"transitions": (3, 3), "start": (3,), "parents": (4,)}),
        (([2, 3],), False, {"transitions": (2, 3, 3), "start": (2, 3), "label_counts": (2,)}),
    ],
)
def test_the_state_dict_keeps_its_names_and_shapes(arguments, shared, shapes):
    state = TreeCRF(*arguments, shared_transitions=shared).state_dict()
    assert {name: value.shape for name, value in state.items()} == shapes


@pytest.mark.too_slow_to_interpret
def test_the_methods_are_the_functions_on_its_parameters(device):
    allowed = torch.rand(4, 3, 3) < 0.7
    allowed[:, 0, 0] = True
    crf = randomised(TreeCRF([2, 3, 3, 1], PARENTS, allowed=allowed, device=device))
    emissions, mask = torch.randn(2, 4, 3, device=device), torch.rand(2, 4, device=device) < 0.8
    labels = torch.zeros(2, 4, dtype=torch.int64, device=device)
    limited = emissions.clone()
    limited[:, 0, 2:] = limited[:, 3, 1:] = -math.inf
    emissions[:, 3, 1:] = math.nan
    arguments = limited, crf.transitions.masked_fill(~allowed.to(device), -math.inf), PARENTS
    for name in ("log_partition", "marginals", "pair_marginals", "entropy", "decode"):
        expected = getattr(functional, f"tree_crf_{name}")(*arguments, start=crf.start, mask=mask)
        torch.testing.assert_close(getattr(crf, name)(emissions, mask=mask), expected)
    loss = crf(emissions, labels, mask=mask, reduction="sum")
    expected = functional.tree_crf_loss(*arguments, labels, start=crf.start, mask=mask)
    torch.testing.assert_close(loss, 2 * expected)
    loss.backward()
    assert (crf.transitions.grad[~crf.allowed] == 0).all()


def test_it_learns_that_children_copy_their_parents():
    crf = TreeCRF(3)
    parents = torch.tensor([[-1, 0, 1], [1, -1, 1]]).repeat(3, 1)
    labels = torch.arange(6)[:, None].expand(6, 3) % 3
    emissions = torch.zeros(6, 3, 3)
    emissions[torch.arange(6), 0, labels[:, 0]] = 3
    optimizer = torch.optim.Adam(crf.parameters(), lr=0.3)
    for _ in range(20):
        optimizer.zero_grad()
        crf(emissions, labels, parents=parents).backward()
        optimizer.step()
    assert crf.decode(emissions, parents=parents).equal(labels)


def test_copies_and_checkpoints_agree():
    def build():
        return TreeCRF([2, 3, 3, 1], PARENTS, allowed=torch.ones(3, 3, device="cpu").tril().bool())

    crf, emissions = randomised(build()), torch.randn(5, 4, 3)
    with torch.device("meta"):
        loaded = build()
    loaded.to_empty(device="cpu").load_state_dict(crf.state_dict())
    for other in (copy.deepcopy(crf), pickle.loads(pickle.dumps(crf)), loaded):
        assert other.marginals(emissions).equal(crf.marginals(emissions))


def test_reset_parameters_restores_what_the_meta_device_lost():
    def build():
        return TreeCRF([2, 2, 1, 2], PARENTS, allowed=[[True, False], [True, True]])

    with torch.device("meta"):
        crf = build()
    crf.to_empty(device="cpu").reset_parameters()
    torch.testing.assert_close(crf.state_dict(), build().state_dict())


def test_constraints_without_values_are_never_made_up():
    with torch.device("meta"):
        crf = TreeCRF(2, allowed=torch.ones(2, 2, dtype=torch.bool))
    with pytest.raises(ValueError, match=r"allowed: .*meta device"):
        crf.to_empty(device="cpu").reset_parameters()


@pytest.mark.parametrize("assign", [False, True])
def test_constraints_set_later_load_into_the_same_constructor(assign):
    trained, loaded = (torch.nn.Sequential(TreeCRF(2, PARENTS)) for _ in range(2))
    randomised(trained)[0].allowed = torch.rand(4, 2, 2) < 0.7
    loaded.load_state_dict(trained.state_dict(), assign=assign)
    torch.testing.assert_close(loaded.state_dict(), trained.state_dict())


def test_a_checkpoint_without_constraints_leaves_those_of_the_constructor():
    allowed, state = torch.eye(2, dtype=torch.bool), randomised(TreeCRF(2)).state_dict()
    crf = TreeCRF(2, allowed=allowed, device="meta").to_empty(device="cpu")
    crf.load_state_dict(state)
    assert "allowed" not in state
    torch.testing.assert_close(crf.state_dict(), state | {"allowed": allowed})


def test_loading_by_assignment_leaves_a_copy_to_restore():
    allowed = torch.eye(3, dtype=torch.bool)
    crf = TreeCRF(3, allowed=allowed)
    crf.load_state_dict(TreeCRF(3).state_dict(), assign=True)
    crf.allowed.fill_(True)
    crf.reset_parameters()
    assert crf.allowed.equal(allowed)


def test_edge_types_pick_the_tables_and_their_constraints():
    allowed, types = torch.rand(5, 3, 3) < 0.8, torch.tensor([4, 0, 1, 4])
    typed = randomised(TreeCRF(3, PARENTS, num_edge_types=5, allowed=allowed))
    per_edge = TreeCRF(3, PARENTS, allowed=allowed[types])
    scores = {"transitions": typed.transitions[types], "start": typed.start.expand(4, 3)}
    per_edge.load_state_dict(scores, strict=False)
    emissions = torch.randn(2, 4, 3)
    found = typed.pair_marginals(emissions, edge_types=types)
    torch.testing.assert_close(found, per_edge.pair_marginals(emissions))


def test_it_compiles_and_exports_whole():
    crf = randomised(TreeCRF([2, 3, 3, 1], PARENTS))
    inputs = torch.randn(5, 4, 3), torch.zeros(5, 4, dtype=torch.int64)
    compiled = torch.compile(crf, fullgraph=True)
    with torch.no_grad():
        exported = torch.export.export(crf, inputs).module()
    expected = crf(*inputs)
    for other in (compiled, exported):
        loss = other(*inputs)
        torch.testing.assert_close(loss, expected)
        gradients = torch.autograd.grad(loss, list(other.parameters()))
        truths = torch.autograd.grad(expected, list(crf.parameters()), retain_graph=True)
        torch.testing.assert_close(gradients, truths)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: TreeCRF(0), "num_labels: expected at least 1"),
        (lambda: TreeCRF(2.5), "num_labels: expected an int"),
        (lambda: TreeCRF([2, 0]), "num_labels: expected at least 1"),
        (lambda: TreeCRF([2, 2], PARENTS), "num_labels: expected 4 counts"),
        (lambda: TreeCRF(2, [1, 0]), "parents: .*cycle"),
        (lambda: TreeCRF(2, [[-1]]), "parents: expected one int per node"),
        (lambda: TreeCRF(2, shared_transitions=False), "shared_transitions: expected True"),
        (lambda: TreeCRF(2, allowed=torch.ones(2, 2)), "allowed: expected dtype"),
        (lambda: TreeCRF(2, allowed=torch.ones(3, 2, 2).bool()), "allowed: expected shape"),
        (lambda: setattr(TreeCRF(2), "allowed", torch.ones(2).bool()), "allowed: expected shape"),
        (lambda: TreeCRF(2, PARENTS, shared_transitions=False, num_edge_types=2), "shared_trans"),
        (lambda: TreeCRF(2, torch.tensor([-1], device="meta")), "parents: .*meta"),
        (lambda: TreeCRF(2, [-1], num_edge_types=2).decode(torch.zeros(1, 1, 2)), "edge_types"),
        (lambda: TreeCRF(2, [-1]).decode(torch.zeros(1, 1, 2), edge_types=[0]), "edge_types"),
        (lambda: TreeCRF(2).decode(torch.zeros(1, 4, 2)), "parents: expected a tree"),
        (lambda: TreeCRF(2, PARENTS).decode(torch.zeros(1, 4, 3)), r"emissions: .*nodes, 2\)"),
        (lambda: TreeCRF(2, PARENTS).decode(torch.zeros(1, 5, 2)), "emissions: .*4 nodes"),
        (lambda: TreeCRF(2, [-1])(torch.zeros(1, 1, 2), None), "labels: expected a tensor"),
        (
            lambda: TreeCRF(2, [-1])(torch.zeros(1, 1, 2), torch.tensor([[0]]), reduction="max"),
            "reduction",
        ),
    ],
)
def test_a_bad_argument_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
