import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import fastconvlstm
from fastconvlstm import ConvLSTM
from fastconvlstm.ops.rnn import cpu_fused
from tests.agreement import assert_same, with_gradients


def peak_bytes(run):
    """The most that torch's CPU allocator holds during `run`, beyond what it held before."""
    run()  # Caches fill.
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run()
    events = [
        each for each in profiler.profiler.kineto_results.events() if each.name() == "[memory]"
    ]
    changes = [each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]
    return torch.tensor(changes).cumsum(0).max().item()


@pytest.mark.parametrize(
    "options",
    [{}, {"bidirectional": True}, {"num_layers": 2}, {"stride": 2}, {"batch_first": True}],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_inference_of_the_last_state_does_not_grow_with_the_steps(options, dtype, monkeypatch):
    monkeypatch.setattr(cpu_fused, "STAGING_FLOATS", 4096)  # In proportion to these tiny frames.
    layer = ConvLSTM(3, 5, return_sequences=False, dtype=dtype, **options)

    def peak(steps):
        frames = torch.randn(steps, 2, 3, 6, 7, dtype=dtype)
        frames = frames.transpose(0, 1) if layer.batch_first else frames
        return peak_bytes(lambda: layer(frames))

    assert peak(400) <= 1.05 * peak(80)


@pytest.mark.parametrize("options", [{}, {"stride": 2}])
def test_recompute_at_least_halves_the_memory_of_training(options):
    frames = torch.randn(64, 2, 2, 24, 24)

    def peak(recompute):
        layer = ConvLSTM(2, 16, recompute=recompute, **options)
        return peak_bytes(lambda: layer(frames)[0].sum().backward())

    assert peak(recompute=True) <= 0.5 * peak(recompute=False)


def test_an_input_convolution_that_torch_runs_is_not_kept():
    frames = torch.randn(32, 2, 2, 48, 48)

    def train(layer):
        return with_gradients(layer(frames)[1], layer)

    dense, dilated = ConvLSTM(2, 16), ConvLSTM(2, 16, dilation=2)
    assert peak_bytes(lambda: train(dilated)) <= 1.25 * peak_bytes(lambda: train(dense))
    with fastconvlstm.backend("reference"):
        expected = train(dilated)
    assert_same(train(dilated), expected)
