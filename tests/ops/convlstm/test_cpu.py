"""Every algorithm of the C++ kernels, on every instruction set that this machine runs."""

import random
from unittest import mock

import pytest
import torch

from fastconvlstm.ops.convlstm import cpu, cpu_winograd, passes
from fastconvlstm.ops.extension import native
from tests.ops.convlstm.cases import Case, check_case, make_call, random_case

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


def tile_of(operands, options):
    results = passes.allocate_results(operands, options)
    return cpu_winograd.forward(operands, options, results, None)[0]


@pytest.mark.usefixtures("target")
@pytest.mark.parametrize("keep_weights", [False, True])
@pytest.mark.parametrize(("outputs", "taps"), [(1, 1), (1, 3), (1, 6), *kernels.winograd_sizes])
def test_each_algorithm(outputs, taps, keep_weights):
    kernels.override_plans((1, outputs, outputs), keep_weights)
    case = Case(in_channels=9, hidden_channels=18, map_size=(7, 11), kernel_size=(taps, taps))
    assert tile_of(*make_call(case, "cpu")) == (1, outputs, outputs)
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
    kernels.override_plans(
        tile, draw.random() < 0.5, draw.randint(1, 14), draw.randint(1, 2), draw.randint(1, 40)
    )
    torch.set_num_threads(draw.choice((1, 1, 2, 5)))
    check_case(case, "cpu")


@pytest.mark.usefixtures("target")
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("seed", range(6))
def test_gate_kernels_around_torchs_convolution(seed, dtype):
    with mock.patch.dict(cpu.STEPWISE, {dtype: cpu.STEPWISE[torch.float64]}):
        check_case(random_case(seed, dtype=dtype), "cpu")
