"""Python threads that share one module. Without the GIL, they also run the bindings at once."""

import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

import fastconvlstm
from tests.agreement import assert_same, with_gradients


def unroll_cell(cell, frames):
    state = None
    with fastconvlstm.cached_weights():
        for frame in frames:
            state = cell(frame, state)
    return state


def query_crf(crf, emissions):
    return crf(emissions, crf.decode(emissions)) + crf.entropy(emissions).sum()


# A module, a call, and the input's shape. Its size varies, so that threads plan and allocate anew.
CASES = {
    "layer": (
        partial(fastconvlstm.ConvGRU, 3, 8),
        lambda layer, frames: layer(frames)[0],
        lambda size: (3, 2, 3, size, 12),
    ),
    "cell": (partial(fastconvlstm.ConvGRUCell, 3, 8), unroll_cell, lambda size: (3, 2, 3, size, 9)),
    "convolution": (
        partial(fastconvlstm.Conv2d, 32, 32, 3, padding=1),
        lambda convolution, maps: convolution(maps),
        lambda size: (2, 32, size, 16),
    ),
    "tree": (
        partial(fastconvlstm.TreeCRF, 4, parents=[-1, 0, 0, 1, 1]),
        query_crf,
        lambda size: (size, 5, 4),
    ),
    "chain": (partial(fastconvlstm.ChainCRF, 20), query_crf, lambda size: (3, size, 20)),
}


@pytest.mark.parametrize("name", CASES)
def test_threads_get_the_results_of_calls_in_turn(name):
    make, call, shape = CASES[name]
    module = make()
    inputs = [torch.randn(shape(8 + index % 7)) for index in range(24)]

    def run(values):
        return with_gradients(call(module, values), module)

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(run, inputs))
    assert_same(found, [run(values) for values in inputs])


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="needs free threading")
def test_importing_leaves_the_gil_off():
    script = "import sys, fastconvlstm; print(sys._is_gil_enabled())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"
