import pytest

from fastconvlstm.ops.extension import native


@pytest.fixture(params=["tiled", "ahead", "narrow"])
def each_cpu_schedule(request):
    """Runs the test on each of the ways in which the C++ kernels can go about a call."""
    span = 2 if request.param == "ahead" else 1
    native.convlstm.override_plans(span=span, narrow=request.param == "narrow")
    yield
    native.convlstm.override_plans()
