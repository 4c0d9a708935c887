"""Every algorithm of the C++ kernels, on every instruction set that this machine runs."""

import random
from unittest import mock

import pytest
import torch

from fastconvlstm.ops.extension import native
from fastconvlstm.ops.rnn import cpu, cpu_fused
from tests.ops.rnn.cases import Case, check_case, evaluate, make_call, random_case
from tests.ops.rnn.plans import plan_of

kernels = native.convlstm


@pytest.fixture(params=native.targets())
def target(request):
    previous = native.target()
    native.set_target(request.param)
    yield
    native.set_target(previous)


@pytest.fixture(autouse=True)
def _restore_choices():
    threads = torch.get_num_threads()
    yield
    kernels.override_plans()
    torch.set_num_threads(threads)


@pytest.mark.usefixtures("target")
@pytest.mark.parametrize("keep_weights", [False, True])
@pytest.mark.parametrize(("outputs", "taps"), [(1, 1), (1, 3), (1, 6), *kernels.winograd_sizes])
def test_each_algorithm(outputs, taps, keep_weights):
    # Ten points on both axes would be too inaccurate, so no plan has them.
    tile = (1, outputs - 2 if outputs + taps - 1 == 10 else outputs, outputs)
    kernels.override_plans(tile, keep_weights)
    case = Case(in_channels=9, hidden_channels=18, map_size=(7, 11), kernel_size=(taps, taps))
    assert plan_of(*make_call(case, "cpu")).tile == tile
    check_case(case, "cpu")


@pytest.mark.usefixtures("target")
@pytest.mark.parametrize("seed", range(30))
def test_random_calls_on_random_plans(seed):
    draw = random.Random(seed)
    case = random_case(
        1000 + seed,
        in_channels=draw.choice((1, 5, 35, 70)),
        hidden_channels=draw.choice((1, 7, 16, 37)),
    )
    tile = [
        draw.choice([1, *(outputs for outputs, taps in kernels.winograd_sizes if taps == size)])
        for size in (1, 1, *case.kernel_size)[-3:]
    ]
    blocks = draw.randint(1, 14), draw.randint(1, 2), draw.randint(1, 40)
    kernels.override_plans(tile, draw.random() < 0.5, *blocks, span=1 + seed % 3)
    torch.set_num_threads(draw.choice((1, 1, 2, 5)))
    check_case(case, "cpu")


@pytest.mark.usefixtures("target")
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("seed", range(6))
def test_gate_kernels_around_torchs_convolution(seed, dtype):
    with mock.patch.dict(cpu.STEPWISE, {dtype: cpu.STEPWISE[torch.float64]}):
        check_case(random_case(seed, dtype=dtype), "cpu")


@pytest.mark.parametrize("seed", range(6))
def test_sequences_that_are_copied_a_span_at_a_time(seed, monkeypatch):
    monkeypatch.setattr(cpu_fused, "STAGING_FLOATS", 500)
    dtype, layout = ((torch.float16, "contiguous"), (torch.float32, "sliced"))[seed % 2]
    shape = {"steps": 7, "map_size": (5, 6), "in_channels": 3, "input": "frames"}
    check_case(random_case(seed, dtype=dtype, layout=layout, **shape), "cpu")


@pytest.mark.parametrize(("hidden_channels", "narrow"), [(2, True), (40, False)])
@pytest.mark.parametrize("threads", [2, 16, 64])
def test_one_sample_is_shared_among_threads_and_repeats_exactly(threads, hidden_channels, narrow):
    kernels.override_plans(narrow=narrow)
    case = Case(
        steps=2, batch=1, in_channels=80, hidden_channels=hidden_channels, map_size=(40, 44)
    )
    operands, options = make_call(case, "cpu")
    incoming = {"output": torch.randn(2, 1, hidden_channels, 40, 44)}
    alone = evaluate(operands, options, incoming)
    torch.set_num_threads(threads)
    first, second = (evaluate(operands, options, incoming) for _ in range(2))
    plan = plan_of(operands, options)
    assert plan is None if narrow else plan.threads == threads
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    for name, tensor in alone.items():
        assert (first[name] - tensor).norm() <= 5e-5 * tensor.norm(), name


@pytest.mark.usefixtures("target")
@pytest.mark.parametrize("seed", range(40))
def test_random_calls_with_pixels_in_lanes(seed):
    draw = random.Random(seed)
    channels = {"in_channels": draw.choice((1, 3, 35)), "hidden_channels": draw.choice((1, 2, 9))}
    case = random_case(2000 + seed, padding_mode="zeros", **channels)
    kernels.override_plans(narrow=True)
    torch.set_num_threads(draw.choice((1, 1, 2, 5)))
    assert plan_of(*make_call(case, "cpu")) is None
    check_case(case, "cpu")


def test_a_narrow_layer_sums_its_gradients_over_many_blocks():
    case = Case(steps=6, batch=2, in_channels=2, hidden_channels=1, map_size=(67, 70))
    assert plan_of(*make_call(case, "cpu")) is None
    check_case(case, "cpu")


def test_large_weights_on_a_small_map_are_applied_to_many_frames_at_once():
    case = Case(steps=12, batch=1, in_channels=256, hidden_channels=96, map_size=(6, 6), mask=True)
    assert plan_of(*make_call(case, "cpu")).span > 1
    check_case(case, "cpu")
