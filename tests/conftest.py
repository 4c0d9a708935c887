import importlib.util
import os
from pathlib import Path

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Read when a kernel is defined.
os.environ.setdefault("KERAS_BACKEND", "torch")

pytest.register_assert_rewrite("tests.agreement", "tests.ops.rnn.cases")

import fastconvlstm  # noqa: E402
from fastconvlstm.ops import routes  # noqa: E402

if os.environ.get("TRITON_INTERPRET") == "1" and importlib.util.find_spec("triton"):
    importlib.import_module("tests.interpreter").speed_up()


def pytest_collection_modifyitems(config, items):
    """Without a GPU, leaves out the Triton variant of tests that are too slow to interpret."""

    def is_too_slow(item):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        is_marked = item.get_closest_marker("too_slow_to_interpret")
        return not HAS_GPU and is_marked and parameters.get("backend") == "triton"

    config.hook.pytest_deselected(items=[item for item in items if is_too_slow(item)])
    items[:] = [item for item in items if not is_too_slow(item)]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("torchscript") and not hasattr(torch.jit, "script"):
        pytest.skip("this version of torch has no TorchScript")


@pytest.fixture(autouse=True)
def _seed_and_poison():
    """Seeds torch, and fills fresh buffers with NaN, so that a value never written shows."""
    torch.manual_seed(0)
    # The public switch would also import and reconfigure the compiler.
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    torch.backends.cudnn.allow_tf32 = False
    yield
    torch._C._set_deterministic_algorithms(False, warn_only=False)


@pytest.fixture(autouse=True)
def _forget_warnings():
    """A slow path is reported once in a process, and each test may expect to hear of it."""
    routes._reported.clear()


@pytest.fixture(params=["reference", "cpu", "triton"])
def backend(request):
    """Runs the test once on each back end, which is forced while it runs. Gives its name."""
    if request.param == "triton" and not importlib.util.find_spec("triton"):
        pytest.skip("needs triton")
    with fastconvlstm.backend(request.param):
        yield request.param


@pytest.fixture
def device(backend):
    """Where the tensors of `backend` live. Without a GPU, Triton is interpreted on the CPU."""
    return torch.device("cuda" if backend == "triton" and HAS_GPU else "cpu")


@pytest.fixture(scope="session")
def data_folder():
    folder = os.environ.get("FASTCONVLSTM_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("needs the data sets in the folder that FASTCONVLSTM_DATA names")
    return Path(folder)
