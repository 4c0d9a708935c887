import copy
import gc
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fastconvlstm
from fastconvlstm import cached_weights, explain
from fastconvlstm.ops import weight_cache
from fastconvlstm.ops.weight_cache import weight_slot
from tests.ops.toy import plain, toy


class Packed:
    """Something to keep in a slot that can be watched by a weak reference."""


def watch(slot):
    return weakref.ref(slot.setdefault("watched", Packed()))


def packings(routes):
    return [route.pass_name for route in routes if route.algorithm == "packed"]


@pytest.fixture
def weight():
    return nn.Parameter(torch.randn(5))


def test_a_loop_packs_once_in_each_direction_though_backward_runs_after_the_scope(weight):
    state = torch.randn(5)
    with explain() as routes:
        with cached_weights():
            for _ in range(4):
                state = toy(state, weight)
        state.sum().backward()
    assert packings(routes) == ["forward", "backward"]


def test_only_the_outermost_scope_frees_and_other_threads_have_none(weight):
    assert weight_slot(weight) is None
    elsewhere = []
    with cached_weights():
        with cached_weights():
            packed = watch(weight_slot(weight))
        assert weight_slot(weight)["watched"] is packed()
        thread = threading.Thread(target=lambda: elsewhere.append(weight_slot(weight)))
        thread.start()
        thread.join()
    assert elsewhere == [None]
    assert packed() is None


def test_a_slot_is_freed_with_the_buffers_of_the_graph(weight):
    with cached_weights():
        loss, packed = toy(torch.randn(5), weight).sum(), watch(weight_slot(weight))
    loss.backward(retain_graph=True)
    assert packed() is not None
    loss.backward()
    assert packed() is None


def step(module, **options):
    module.weight.grad = torch.ones(5)
    torch.optim.Adam(module.parameters(), lr=1, **options).step()


def replace_data_twice(module):
    """The second tensor is likely to get the address that the first replacement freed."""
    for _ in range(2):
        module.weight.data = module.weight.data * 2


def swap(module):
    torch.utils.swap_tensors(module.weight, nn.Parameter(torch.ones(5)))


@pytest.mark.parametrize(
    "change",
    [
        lambda module: module.weight.mul_(2),
        lambda module: module.weight.detach()[1:].zero_(),
        step,
        lambda module: step(module, fused=True),
        lambda module: module.load_state_dict({"weight": torch.ones(5)}),
        lambda module: module.load_state_dict({"weight": torch.ones(5)}, assign=True),
        replace_data_twice,
        swap,
    ],
    ids=["in place", "detached", "step", "fused step", "load", "assign", "data", "swap"],
)
@pytest.mark.parametrize(
    "read", [lambda weight: weight, lambda weight: weight[:], lambda weight: weight.data]
)
@torch.no_grad()
def test_a_visible_change_is_noticed(change, read, weight):
    module, x = nn.ParameterDict({"weight": weight}), torch.randn(5)
    with cached_weights():
        for _ in range(3):
            toy(x, read(module.weight))
        change(module)
        assert_close(toy(x, read(module.weight)), plain(x, module.weight))


def test_views_share_a_slot_only_with_equal_views(weight):
    with cached_weights():
        assert weight_slot(weight[:2], None) is weight_slot(weight[:2], None) is not None
        others = weight[1:3], weight[:3], weight[:4:2]
        assert all(weight_slot(other) is not weight_slot(weight[:2]) for other in others)


@torch.no_grad()
def test_temporary_weights_are_not_confused_and_do_not_pile_up(weight):
    x = torch.randn(5)
    gc.disable()
    try:
        with cached_weights():
            for scale in range(20):
                temporary = weight * scale
                for _ in range(3):
                    assert_close(toy(x, temporary), plain(x, temporary))
                del temporary
                assert not weight_cache._thread.entries
    finally:
        gc.enable()


def test_a_temporary_gets_a_slot_only_when_it_comes_again(weight):
    with cached_weights():
        temporary = weight * 2
        assert weight_slot(temporary) is None
        assert weight_slot(temporary) is weight_slot(temporary) is not None


def test_weights_that_do_not_count_their_changes_are_not_cached(weight):
    with torch.inference_mode(), cached_weights():
        assert weight_slot(weight[1:]) is not None
        with pytest.warns(fastconvlstm.SlowPathWarning, match="inference mode"):
            assert weight_slot(copy.deepcopy(weight)) is None


def test_the_scope_compiles_as_a_block_and_as_a_decorator(weight):
    @cached_weights()
    def twice(x):
        with cached_weights():
            return toy(toy(x, weight), weight)

    x, compiled = torch.randn(5), torch.compile(twice, backend="eager", fullgraph=True)
    with explain() as routes:
        twice(x)
    assert packings(routes) == ["forward"]
    assert_close(compiled(x), plain(plain(x, weight), weight))
