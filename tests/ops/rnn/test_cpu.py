"""Every schedule of the C++ time loops, on every instruction set that this machine runs."""

import random
import signal
from unittest import mock

import pytest
import torch

import fastconvlstm
from fastconvlstm import ConvGRUCell, ConvLSTM, ConvLSTMCell, cached_weights
from fastconvlstm.ops.extension import native
from fastconvlstm.ops.rnn import cpu, cpu_fused, op
from fastconvlstm.ops.rnn.cells import CELLS
from tests.agreement import assert_same, with_gradients
from tests.ops.plans import force_random_plan, reports
from tests.ops.rnn.cases import Case, check_case, evaluate, make_call, random_case


@pytest.mark.usefixtures("each_target", "planner")
@pytest.mark.parametrize("seed", range(45))
def test_random_calls_on_random_plans(seed):
    draw = random.Random(seed)
    case = random_case(
        1000 + seed,
        in_channels=draw.choice((1, 5, 35, 70)),
        hidden_channels=draw.choice((1, 7, 16, 37)),
    )
    force_random_plan(draw, case.kernel_size)
    torch.set_num_threads(draw.choice((1, 1, 2, 5)))
    with reports() as found:
        check_case(case, "cpu")
    assert {report.batching.pixels_in_lanes for report in found} == {False}


@pytest.mark.usefixtures("each_target")
@pytest.mark.parametrize("seed", range(45))
def test_random_calls_with_pixels_in_lanes(seed, planner):
    draw = random.Random(seed)
    channels = {"in_channels": draw.choice((1, 3, 35)), "hidden_channels": draw.choice((1, 2, 9))}
    case = random_case(2000 + seed, batch=draw.choice((1, 2, 7)), **channels)
    planner(pixels_in_lanes=True, shards=seed % 2 == 0, group=seed % 3, span=seed % 4)
    torch.set_num_threads(draw.choice((1, 1, 2, 5)))
    with reports() as found:
        check_case(case, "cpu")
    assert {report.batching.pixels_in_lanes for report in found} == {True}


@pytest.mark.usefixtures("each_target")
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("seed", range(6))
def test_gate_kernels_around_torchs_convolution(seed, dtype):
    with mock.patch.object(cpu, "STEPWISE_DTYPES", {dtype}):
        check_case(random_case(seed, dtype=dtype, cell=list(CELLS)[seed % len(CELLS)]), "cpu")


@pytest.mark.parametrize(("stride", "by_torch"), [(1, True), (2, False)])
def test_matrix_units_get_no_convolution_that_crashes_torch(stride, by_torch):
    layer = fastconvlstm.ConvLSTM(4, 8, 1, stride=stride, padding=0).bfloat16()
    with (
        mock.patch.object(cpu, "STEPWISE_DTYPES", {torch.bfloat16}),
        fastconvlstm.explain() as routes,
    ):
        layer(torch.randn(2, 2, 4, 8, 8).bfloat16())[0].sum().backward()
    assert ["torch" in route.algorithm for route in routes] == [by_torch] * 2


@pytest.mark.parametrize("cell", CELLS)
def test_what_is_saved_does_not_depend_on_the_cpus_matrix_units(cell):
    def saved_sizes(stepwise_dtypes):
        with mock.patch.object(cpu, "STEPWISE_DTYPES", stepwise_dtypes):
            saved = cpu.allocate_saved(*make_call(Case(cell=cell, dtype=torch.bfloat16), "cpu"))
        return [(tensor.shape, tensor.dtype) for tensor in saved]

    assert saved_sizes({torch.bfloat16}) == saved_sizes(set())


@pytest.mark.parametrize("seed", range(6))
def test_sequences_that_are_copied_a_span_at_a_time(seed, monkeypatch):
    monkeypatch.setattr(cpu_fused, "STAGING_FLOATS", 500)
    dtype, layout = ((torch.float16, "contiguous"), (torch.float32, "sliced"))[seed % 2]
    shape = {"steps": 7, "map_size": (5, 6), "in_channels": 3, "input": "frames"}
    check_case(random_case(seed, dtype=dtype, layout=layout, **shape), "cpu")


@pytest.mark.parametrize(("hidden_channels", "pixels_in_lanes"), [(2, True), (40, False)])
@pytest.mark.parametrize(("threads", "batch"), [(2, 1), (16, 1), (64, 1), (3, 5)])
def test_threads_share_a_call_and_it_repeats_exactly(
    threads, batch, hidden_channels, pixels_in_lanes, planner
):
    planner(pixels_in_lanes=pixels_in_lanes, shards=batch > 1)
    map_size = (64, 66) if batch == 1 and pixels_in_lanes else (30, 34)
    case = Case(
        steps=2, batch=batch, in_channels=40, hidden_channels=hidden_channels, map_size=map_size
    )
    operands, options = make_call(case, "cpu")
    incoming = {"output": torch.randn(2, batch, hidden_channels, *map_size)}
    torch.set_num_threads(1)
    alone = evaluate(operands, options, incoming)
    torch.set_num_threads(threads)
    with reports() as found:
        first, second = (evaluate(operands, options, incoming) for _ in range(2))
    assert {report.batching.shards * report.main.threads for report in found} == {threads}
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    for name, tensor in alone.items():
        assert (first[name] - tensor).norm() <= 5e-5 * tensor.norm(), name


def report_of(case):
    with reports() as found:
        check_case(case, "cpu")
    return found[0]


@pytest.mark.parametrize("padding_mode", ["zeros", "circular"])
def test_one_hidden_channel_has_pixels_in_lanes_and_sums_over_many_panels(padding_mode):
    shape = {"in_channels": 2, "hidden_channels": 1, "map_size": (67, 70)}
    assert report_of(Case(steps=6, padding_mode=padding_mode, **shape)).batching.pixels_in_lanes


def test_tiny_maps_share_vectors():
    case = Case(batch=300, in_channels=2, hidden_channels=2, map_size=(2, 2), peephole="position")
    assert report_of(case).batching.slot_samples > 1


def test_large_weights_on_a_small_map_are_applied_to_many_frames_at_once():
    case = Case(steps=12, batch=1, in_channels=256, hidden_channels=96, map_size=(6, 6), mask=True)
    assert report_of(case).span > 1


@pytest.mark.usefixtures("each_cpu_schedule")
@pytest.mark.parametrize("kind", [ConvLSTMCell, ConvGRUCell])
def test_cached_weights_serve_maps_of_several_sizes_in_both_directions(kind):
    cell = kind(12, 12)
    frames = [torch.randn(3, 2, 12, *size) for size in ((9, 14), (1, 5), (20, 3), (9, 14))]

    def run():
        states = []
        for sequence in frames:
            states.append(None)
            for frame in sequence:
                states[-1] = cell(frame, states[-1])
        return with_gradients(states, cell)

    with cached_weights():
        cached = run()
    assert_same(cached, run())


def test_a_backward_pass_refuses_what_another_instruction_set_saved():
    operands, options = make_call(Case(), "cpu")
    previous, output = native.target(), op.conv_rnn(operands, options).output
    lanes = native.conv.lanes()
    try:
        for target in native.targets():
            native.set_target(target)
            if native.conv.lanes() != lanes:
                with pytest.raises(ValueError, match="on this instruction set"):
                    output.sum().backward(retain_graph=True)
    finally:
        native.set_target(previous)
    output.sum().backward()
    assert operands.input.grad.isfinite().all()


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs interval timers")
@pytest.mark.parametrize("threads", [1, 2])
def test_a_signal_ends_a_sequence_that_would_take_hours(threads, planner):
    layer = ConvLSTM(8, 16, return_sequences=False).requires_grad_(False)
    frames = torch.randn(1, 2, 8, 32, 32).expand(10**8, -1, -1, -1, -1)
    torch.set_num_threads(threads)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with pytest.raises(KeyboardInterrupt):
            layer(frames)
    finally:
        signal.signal(signal.SIGALRM, previous)
    check_case(Case(), "cpu")
