import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from fastconvlstm import ConvGRU, ConvLSTM
from fastconvlstm.ops.extension import native
from fastconvlstm.ops.rnn import cpu_fused
from tests.agreement import with_gradients


def peak_bytes(run):
    """The most that torch's CPU allocator holds during `run`, plus the C++ kernels' workspace."""
    run()  # Caches fill.
    native.workspace_peak(reset=True)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run()
    events = [
        each for each in profiler.profiler.kineto_results.events() if each.name() == "[memory]"
    ]
    changes = [each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]
    return torch.tensor(changes).cumsum(0).max().item() + native.workspace_peak()


def test_the_workspace_is_counted():
    layer, frames = ConvLSTM(16, 16), torch.randn(1, 1, 16, 24, 24)
    total = peak_bytes(lambda: layer(frames))
    assert 0 < native.workspace_peak() < total


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (ConvLSTM, {}),
        (ConvLSTM, {"bidirectional": True}),
        (ConvLSTM, {"num_layers": 2}),
        (ConvLSTM, {"stride": 2}),
        (ConvGRU, {"batch_first": True}),
        (ConvGRU, {"num_layers": 2, "reset_after": True}),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_inference_of_the_last_state_does_not_grow_with_the_steps(
    kind, options, dtype, monkeypatch
):
    monkeypatch.setattr(cpu_fused, "STAGING_FLOATS", 1 << 15)  # In proportion to these tiny frames.
    layer = kind(3, 5, return_sequences=False, dtype=dtype, **options)

    def peak(steps):
        frames = torch.randn(steps, 2, 3, 6, 7, dtype=dtype)
        frames = frames.transpose(0, 1) if layer.batch_first else frames
        return peak_bytes(lambda: layer(frames))

    # The kernels convolve the input a span at a time, and on such tiny frames a span is long.
    assert peak(4000) <= 1.05 * peak(2000)


@pytest.mark.parametrize(
    ("kind", "options"), [(ConvLSTM, {}), (ConvLSTM, {"stride": 2}), (ConvGRU, {})]
)
def test_recompute_at_least_halves_the_memory_of_training(kind, options):
    frames = torch.randn(64, 2, 2, 24, 24)

    def peak(recompute):
        layer = kind(2, 16, recompute=recompute, **options)
        return peak_bytes(lambda: layer(frames)[0].sum().backward())

    assert peak(recompute=True) <= 0.5 * peak(recompute=False)


def test_the_result_of_a_dilated_input_convolution_is_not_kept():
    frames = torch.randn(32, 2, 2, 48, 48)

    def train(layer):
        return with_gradients(layer(frames)[1], layer)

    dense, dilated = ConvLSTM(2, 16), ConvLSTM(2, 16, dilation=2)
    assert peak_bytes(lambda: train(dilated)) <= 1.25 * peak_bytes(lambda: train(dense))
