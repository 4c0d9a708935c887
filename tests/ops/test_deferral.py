"""Loops whose steps share one product for the weights' gradients, against plain PyTorch."""

import copy
import gc
import random
import weakref

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import fastconvlstm
from fastconvlstm import cached_weights, explain
from fastconvlstm.functional import conv_gru_cell
from fastconvlstm.ops import deferral
from fastconvlstm.ops.conv.reference import PADDING_MODES
from tests.agreement import assert_same, with_gradients


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(deferral, "_COST_PER_FACTOR", 0)
    monkeypatch.setattr(deferral, "_COST_PER_STEP", 0)


class HandWritten(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = fastconvlstm.Conv2d(16, 8, 3, padding=1)

    def forward(self, frame, state):
        return self.convolution(torch.cat([frame, frame if state is None else state], 1)).tanh()


def unroll(step, frames, state=None):
    for frame in frames:
        state = step(frame, state)
    return state


def loss_of(state):
    return tree_leaves(state)[0].square().sum()


def count_products(routes):
    """Passes of the plain convolution, which is what multiplies a cell's factors."""
    return sum(route.pass_name == "backward" and route.op[4] != "_" for route in routes)


def assert_as_reference(run):
    """Gives the routes of `run` on the kernels."""
    with fastconvlstm.backend("reference"):
        expected = run()
    with fastconvlstm.backend("cpu"), explain() as routes:
        assert_same(run(), expected)
    return routes


@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize("seed", range(24))
def test_random_cells(seed):
    draw = random.Random(seed)
    axes, in_channels = draw.choice([1, 2, 2, 3]), draw.choice([0, 3, 12, 12])
    kind, options = draw.choice(
        [("LSTM", {}), ("LSTM", {"peephole": True}), ("GRU", {}), ("GRU", {"reset_after": True})]
    )
    options |= draw.choice([{}, {}, {"stride": 2}, {"dilation": 2, "padding": 1}])
    make = getattr(fastconvlstm, f"Conv{kind}Cell" + f"{axes}d" * (axes != 2))
    channels, kernel = draw.choice([2, 9, 16]), draw.choice([2, 3, 3])
    cell = make(in_channels, channels, kernel, padding_mode=draw.choice(PADDING_MODES), **options)
    shape = draw.choice([1, 3]), in_channels or channels, *[6] * axes
    start, frames = torch.randn(shape, requires_grad=True), torch.randn(4, *shape)

    def run():
        if in_channels:
            return with_gradients(unroll(cell, frames * start), start, cell)
        state = (start, start) if kind == "LSTM" else start
        return with_gradients(unroll(cell, [None] * 4, state), start, cell)

    assert count_products(assert_as_reference(run)) > 0


@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize("gate_order", ["rnz", "nzr"])
def test_gates_in_another_order(gate_order):
    cell, frames = fastconvlstm.ConvGRUCell(8, 8), torch.randn(3, 1, 8, 3, 3)

    def step(frame, state):
        return conv_gru_cell(frame, *cell.parameters(), state, gate_order=gate_order)

    assert count_products(assert_as_reference(lambda: with_gradients(unroll(step, frames), cell)))


@pytest.mark.parametrize("make", [fastconvlstm.ConvLSTMCell, fastconvlstm.ConvGRUCell])
@pytest.mark.parametrize("hardness", ["offset", "outlier", "one weighted pixel", "silent channel"])
def test_the_shared_product_is_accurate_on_hard_values(hardness, make):
    cell, frames, weights = make(96, 96), torch.randn(6, 1, 96, 9, 9), torch.randn(1, 96, 9, 9)
    if hardness == "offset":
        frames += 5
    elif hardness == "outlier":
        frames[2, 0, 0, 4, 4] = 300
    elif hardness == "one weighted pixel":
        weights[..., 0, 0] *= 1e5
    else:
        frames[:, :, 0] = 0

    def gradients(cell, frames):
        hidden = tree_leaves(unroll(cell, frames))[0]
        return torch.autograd.grad((hidden * weights).sum(), cell.parameters())

    with explain() as routes:
        found = gradients(cell, frames)
    assert count_products(routes) > 0
    expected = gradients(cell.double(), frames.double())
    assert_same(found, expected)
    assert not found[0][expected[0] == 0].any()


def for_the_input_and_then_the_weights(cell, frames):
    loss = loss_of(unroll(cell, frames))
    first = torch.autograd.grad(loss, frames, retain_graph=True)
    return first, [torch.autograd.grad(loss, cell.parameters(), retain_graph=True) for _ in "12"]


def from_an_early_step(cell, frames):
    early = unroll(cell, frames[:3])
    late = unroll(cell, frames[3:], early)
    first = torch.autograd.grad(loss_of(early), cell.parameters(), retain_graph=True)
    return first, torch.autograd.grad(loss_of(late), cell.parameters())


def with_a_penalty_on_the_gradients(cell, frames):
    loss = loss_of(unroll(cell, frames))
    gradients = torch.autograd.grad(loss, [frames, *cell.parameters()], create_graph=True)
    return with_gradients(gradients, cell)


def with_a_hook(cell, frames):
    seen = []
    handle = next(cell.parameters()).register_hook(seen.append)
    loss_of(unroll(cell, frames)).backward()
    handle.remove()
    return seen


def after_a_failed_pass(cell, frames):
    early = unroll(cell, frames[:3])
    loss = loss_of(unroll(cell, frames[3:], early))
    handle = tree_leaves(early)[0].register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        loss.backward(retain_graph=True)
    handle.remove()
    return torch.autograd.grad(loss, cell.parameters())


def checkpointed(use_reentrant):
    def run(cell, frames):
        state = None
        for part in frames.split(3):
            state = checkpoint(unroll, cell, part, state, use_reentrant=use_reentrant)
        loss_of(state).backward()
        return [weight.grad for weight in cell.parameters()]

    return run


def while_training(cell, frames):
    optimizer = torch.optim.SGD(cell.parameters(), 0.01)
    for _ in range(3):
        loss_of(unroll(cell, frames)).backward()
        optimizer.step()
    return list(cell.parameters())


def in_interleaved_passes(cell, frames):
    """Each pass must have its gradients before it leaves the cell, as FSDP assumes."""
    weight, seen = next(cell.parameters()), []
    losses = []
    for scale in (1, 2, 3):
        start = frames * scale
        start.register_hook(lambda _: seen.append(weight.grad.clone()))
        losses.append(loss_of(unroll(cell, start[:2])))
    for loss in losses:
        loss.backward()
    return seen


def with_cached_weights(cell, frames):
    with cached_weights():
        return with_gradients(unroll(cell, frames), frames, cell)


def with_a_weight_frozen_halfway(cell, frames):
    early = unroll(cell, frames[:3])
    weight = next(cell.parameters()).requires_grad_(False)
    loss = loss_of(unroll(cell, frames[3:], early))
    return torch.autograd.grad(loss, weight.requires_grad_())


def after_a_cast_there_and_back(cell, frames):
    """Each weight has its old address and a new accumulator, while an older graph lives on."""
    earlier, values = unroll(cell, frames[:2]), [weight.data for weight in cell.parameters()]
    for weight, value in zip(cell.double().parameters(), values, strict=True):
        weight.data = value
    return earlier, with_gradients(unroll(cell, frames), cell)


def with_generated_weights(cell, frames):
    """As a hypernetwork may do, it gives each Parameter a new history in place."""
    states = []
    for _ in range(2):
        sources = [weight.detach().clone().requires_grad_() for weight in cell.parameters()]
        for weight, source in zip(cell.parameters(), sources, strict=True):
            weight.detach_().copy_(source)
        states.append(unroll(cell, frames[:2]))
    return with_gradients(states[-1], sources)


def for_one_weight_at_a_time(cell, frames):
    loss = loss_of(unroll(cell, frames))
    for weight in cell.parameters():
        loss.backward(inputs=[weight], retain_graph=True)
    return [weight.grad for weight in cell.parameters()]


@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize("make", [lambda: fastconvlstm.ConvLSTMCell(8, 8), HandWritten])
@pytest.mark.parametrize(
    "use",
    [
        for_the_input_and_then_the_weights,
        from_an_early_step,
        with_a_penalty_on_the_gradients,
        with_a_hook,
        after_a_failed_pass,
        checkpointed(use_reentrant=True),
        checkpointed(use_reentrant=False),
        while_training,
        in_interleaved_passes,
        with_cached_weights,
        with_a_weight_frozen_halfway,
        after_a_cast_there_and_back,
        with_generated_weights,
        for_one_weight_at_a_time,
    ],
)
@pytest.mark.filterwarnings("ignore:.*second derivative")
def test_autograd_behaves_as_usual(use, make):
    cell, frames = make(), torch.randn(6, 1, 8, 3, 3, requires_grad=True)
    assert_as_reference(lambda: use(copy.deepcopy(cell), frames))


@pytest.mark.usefixtures("at_any_size")
def test_compiled_autograd():
    cell, frames = fastconvlstm.ConvLSTMCell(8, 8), torch.randn(3, 1, 8, 3, 3)
    expected = torch.autograd.grad(loss_of(unroll(cell, frames)), cell.parameters())
    for _ in range(2):  # The first loss still lives while the second is computed.
        cell.zero_grad()
        loss = loss_of(unroll(cell, frames))
        with torch._dynamo.config.patch(compiled_autograd=True):
            torch.compile(lambda loss: loss.backward(), backend="eager")(loss)
        assert_same([weight.grad for weight in cell.parameters()], expected)


@pytest.mark.parametrize(("steps", "side", "products"), [(3, 4, 2), (1, 4, 0), (3, 32, 0)])
def test_only_loops_on_small_maps_are_deferred_and_nothing_outlives_them(steps, side, products):
    cell = fastconvlstm.ConvLSTMCell(64, 64)
    for _ in range(2):
        loss = loss_of(unroll(cell, torch.randn(steps, 1, 64, side, side)))
        with explain() as routes:
            loss.backward()
        assert count_products(routes) == products
    gc.disable()
    try:
        weight = weakref.ref(cell.weight_hh)
        del cell, loss
        assert weight() is None
    finally:
        gc.enable()
