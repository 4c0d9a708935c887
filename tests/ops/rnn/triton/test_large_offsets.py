"""Offsets past 2^31 elements, interpreted.

Only the last sample's programs run, and memory that is never touched costs nothing.
"""

import os
from itertools import pairwise

import pytest
import torch

pytest.importorskip("triton")

from triton.runtime.interpreter import interpreter_builder

from fastconvlstm.ops.gpu import launch
from fastconvlstm.ops.rnn import passes
from fastconvlstm.ops.rnn.problem import Gradients, ResultGradients
from fastconvlstm.ops.rnn.triton import routes, single_step
from tests.ops.rnn.cases import Case, make_call

CHANNELS, MAP_SIZE = 16, (8, 16)  # A sample is a whole number of tiles.
MEMORY_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

pytestmark = [
    pytest.mark.skipif(not launch.INTERPRETED, reason="test_card.py runs these in full"),
    pytest.mark.skipif(MEMORY_BYTES < 12 << 30, reason="Linux would refuse to reserve 9 GB"),
]


def run_last_sample_only(monkeypatch, batch):
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", False)
    usual_launch, set_program = launch.Kernel.launch, interpreter_builder.set_grid_idx

    def launch_last(self, programs, tensors, integers, *rest):
        ends = [*integers[2:], programs] if self is single_step.join_factors else [programs]
        chosen = []
        for start, end in pairwise([0, *ends]):  # Weights have no batch, and run whole.
            chosen += range(end - (end - start) // batch if end - start >= batch else start, end)

        def set_chosen_program(x, y, z):
            interpreter_builder.grid_dim = (programs, 1, 1)
            set_program(chosen[x], y, z)

        monkeypatch.setattr(interpreter_builder, "set_grid_idx", set_chosen_program)
        usual_launch(self, len(chosen), tensors, integers, *rest)

    monkeypatch.setattr(launch.Kernel, "launch", launch_last)


def run_passes(operands, options, backward):
    """The last sample's results, and the gradient that needs none of torch's convolutions."""
    saved = passes.allocate_saved(operands, options) if backward else None
    results = passes.forward(operands, options, saved)
    found = [results.h_n, results.c_n]
    if backward:
        wanted = [name == "c_0" for name in Gradients._fields]
        found.append(
            passes.backward(operands, options, saved, ResultGradients(*results), wanted).c_0
        )
    return [tensor[-1].clone() for tensor in found]


@pytest.mark.parametrize(
    ("steps", "return_sequences", "backward"),
    [(1, True, False), (1, False, False), (2, True, True)],
)
@torch.no_grad()
def test_the_last_sample_of_a_huge_batch(steps, return_sequences, backward, monkeypatch):
    # Forward the states pass 2^31 elements, and backward a step's gates do.
    sample_size = CHANNELS * MAP_SIZE[0] * MAP_SIZE[1] * (4 if backward else 1)
    batch = 2**31 // sample_size + 2
    case = Case(0, "lstm", steps, 1, CHANNELS, CHANNELS, MAP_SIZE, dtype=torch.float16)
    operands, options = make_call(case, "triton")
    options = options._replace(return_sequences=return_sequences)
    expected = run_passes(operands, options, backward)

    run_last_sample_only(monkeypatch, batch)
    huge = {}
    for name, axis in (("input", 1), ("h_0", 0), ("c_0", 0)):
        small = getattr(operands, name)
        huge[name] = small.new_empty(*small.shape[:axis], batch, *small.shape[axis + 1 :])
        huge[name].narrow(axis, batch - 1, 1).copy_(small)
    # The route of one sample, or torch would convolve it all and the tiles would differ.
    choose = routes.choose_route
    monkeypatch.setattr(routes, "choose_route", lambda layer, _, *rest: choose(layer, 128, *rest))
    found = run_passes(operands._replace(**huge), options, backward)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
