import pytest
import torch

from fastconvlstm.ops.extension import native


@pytest.fixture
def planner():
    """Gives the function that overrides the C++ planner's choices, and undoes those and threads."""
    threads = torch.get_num_threads()
    yield native.conv.override_plans
    native.conv.override_plans()
    torch.set_num_threads(threads)


@pytest.fixture(params=native.targets() if native else [])
def each_target(request):
    """Runs the test on each instruction set that this machine has."""
    previous = native.target()
    native.set_target(request.param)
    yield
    native.set_target(previous)


@pytest.fixture(params=["joint", "projected", "nchw"])
def each_cpu_schedule(request, planner):
    """Runs the test on each of the ways in which the C++ kernels can go about a recurrent layer."""
    planner(span=2 if request.param == "projected" else 1, pixels_in_lanes=request.param == "nchw")
