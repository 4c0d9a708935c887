"""What only a card can show."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence

pytest.importorskip("triton")

import triton

import fastconvlstm
from bench.convlstm.forcing import forced_route, forced_tile, list_tiles
from fastconvlstm.ops.rnn import op
from fastconvlstm.ops.rnn.cells import CELLS
from fastconvlstm.ops.rnn.problem import Operands
from tests.ops.rnn.cases import Case, check_case, evaluate, make_call, random_case

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
LAYER = Case(steps=5, batch=3, in_channels=10, hidden_channels=64, map_size=(21, 19))
LAYER = dataclasses.replace(LAYER, dtype=torch.bfloat16, autocast=True)
CASES = {
    "layer": LAYER,
    "options": dataclasses.replace(LAYER, mask=True, peephole="channel", reverse=True),
    "small map": dataclasses.replace(LAYER, in_channels=256, hidden_channels=256, map_size=(6, 6)),
    "gru": dataclasses.replace(LAYER, cell="gru", mask=True),
    "gru_reset_after": dataclasses.replace(LAYER, cell="gru_reset_after", layout="channels_last"),
    "cell": dataclasses.replace(LAYER, steps=1, return_sequences=False),
    "float64": dataclasses.replace(LAYER, dtype=torch.float64, autocast=False),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def make_training(case, backend="triton", device=DEVICE):
    """Gives the operands, and a function for their results and gradients."""
    operands, options = make_call(case, backend, device)
    shapes = {f"{state}_n": operands.state_shape(options) for state in CELLS[case.cell].states}
    if case.return_sequences:
        shapes["output"] = (case.steps, *operands.state_shape(options))
    generator = torch.Generator().manual_seed(1)
    incoming = {
        name: torch.randn(shape, generator=generator).to(device) for name, shape in shapes.items()
    }
    return operands, lambda: evaluate(operands, options, incoming)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_device=False)


def assert_near(found, exact, tolerance):
    for name, tensor in exact.items():
        assert (found[name].double() - tensor).norm() <= tolerance * tensor.norm(), name


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(
    ("dtype", "autocast"),
    [
        (torch.float64, False),
        (torch.float32, False),
        (torch.float16, False),
        (torch.bfloat16, False),
        (torch.bfloat16, True),
    ],
)
def test_every_dtype(seed, dtype, autocast):
    channels = {"hidden_channels": 24} if seed % 2 else {}
    check_case(random_case(seed, dtype=dtype, autocast=autocast, **channels), "triton", DEVICE)


@each_case
@pytest.mark.parametrize("fused", [False, True])
def test_larger_layers_on_both_routes(case, fused):
    with forced_route(fused and case.dtype != torch.float64):
        check_case(case, "triton", DEVICE)


@pytest.mark.parametrize(("kind", "tile", "backward"), list_tiles(), ids=str)
def test_every_tile_over_many_programs(kind, tile, backward):
    case = dataclasses.replace(LAYER, hidden_channels=136, mask=True, peephole="position")
    with forced_tile(tile, backward), forced_route(fused=True):
        if kind == "16-bit":
            return check_case(case, "triton", DEVICE)
        case = dataclasses.replace(case, dtype=torch.float32, autocast=False)
        if kind == "scalar":
            return check_case(case, "triton", DEVICE)
        exact = make_training(dataclasses.replace(case, dtype=torch.float64), "reference")[1]()
        torch.backends.cudnn.allow_tf32 = True
        # A factor keeps 10 bits, and a gradient passes through several.
        assert_near(make_training(case)[1](), exact, 8 * 2**-10)


@each_case
def test_repeated_runs_give_the_same_bits(case):
    _, train = make_training(case)
    expected = train()
    for _ in range(20):
        assert_same(train(), expected)


@each_case
def test_a_cuda_graph_follows_its_inputs(case):
    operands, train = make_training(case)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        train()
    with torch.cuda.graph(graph, stream=stream):
        captured = train()
    with torch.no_grad():
        operands.input.mul_(0.5)
        operands.weight_hh.neg_()
    graph.replay()
    assert_same(captured, train())


@each_case
def test_work_goes_to_the_current_stream(case):
    operands, train = make_training(case)
    expected, frames = train(), operands.input.detach().clone()
    operands.input.detach().zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # A kernel on any other stream would read the zeros.
        operands.input.detach().copy_(frames)
        found = train()
    torch.cuda.synchronize()
    assert_same(found, expected)


def assert_never_waits(train):
    expected = train()
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = train()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(found, expected)


@each_case
def test_the_host_never_waits(case):
    assert_never_waits(make_training(case)[1])


@pytest.mark.parametrize("form", ["list", "on the host", "on the card", "mask", "packed"])
def test_ragged_sequences_do_not_make_the_host_wait(form):
    layer = fastconvlstm.ConvLSTM(3, 8, device=DEVICE)
    frames, lengths = torch.randn(4, 3, 3, 6, 6, device=DEVICE), torch.tensor([2, 4, 3])
    arguments = {
        "list": {"lengths": lengths.tolist()},
        "on the host": {"lengths": lengths},
        "on the card": {"lengths": lengths.to(DEVICE)},
        "mask": {"mask": (torch.arange(4)[:, None] < lengths).to(DEVICE)},
        "packed": {"input": pack_padded_sequence(frames, lengths, enforce_sorted=False)},
    }[form]

    def train():
        _, (h_n, _) = layer(**{"input": frames} | arguments)
        return torch.autograd.grad(h_n.sum(), list(layer.parameters()))

    assert_never_waits(train)


def test_several_threads():
    _, train = make_training(LAYER)
    expected = train()
    with ThreadPoolExecutor(4) as pool:
        for future in [pool.submit(train) for _ in range(8)]:
            assert_same(future.result(), expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two cards")
def test_tensors_on_another_card_than_the_current_one():
    check_case(LAYER, "triton", "cuda:1")
    assert torch.cuda.current_device() == 0


@each_case
def test_misaligned_operands(case):
    def misalign(tensor):
        if tensor is None:
            return None
        return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)

    operands, options = make_call(case, "triton", DEVICE)
    with torch.no_grad():
        expected = op.conv_rnn(operands, options)
        found = op.conv_rnn(Operands(*map(misalign, operands)), options)
    assert_near(found._asdict(), {"h_n": expected.h_n.double()}, torch.finfo(case.dtype).eps * 4)


def test_a_new_length_compiles_nothing(monkeypatch):
    make_training(LAYER)[1]()
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **details: compiled.append(details["repr"])
    )
    for steps in (1, 2, 17, 32):
        make_training(dataclasses.replace(LAYER, steps=steps))[1]()
    assert compiled == []


@torch.no_grad()
def test_inference_memory_does_not_grow_with_the_length():
    peaks = []
    for steps in (32, 32, 320):  # The first call also sets up cuDNN.
        call = make_call(
            dataclasses.replace(LAYER, steps=steps, return_sequences=False), "triton", DEVICE
        )
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        op.conv_rnn(*call)
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert peaks[2] <= 1.1 * peaks[1]


def test_offsets_past_two_to_the_31():
    """A step's gates pass 2^31 elements, and every sample is the same as a lone one."""
    if torch.cuda.mem_get_info()[0] < 48 << 30:
        pytest.skip("needs 48 GB of free memory")
    case = Case(0, "lstm", 2, 1, 8, 32, (64, 64), dtype=torch.bfloat16, h_0=False, c_0=False)
    operands, options = make_call(case, "triton", DEVICE)
    operands = Operands(*(None if tensor is None else tensor.detach() for tensor in operands))

    def last_sample(batch):
        frames = operands.input.repeat(1, batch, 1, 1, 1).requires_grad_()
        output = op.conv_rnn(operands._replace(input=frames), options).output
        (gradient,) = torch.autograd.grad(output, frames, output.detach())
        return {"output": output[:, -1].detach().double(), "gradient": gradient[:, -1].double()}

    for fused in (True, False):
        with forced_route(fused):
            assert_near(last_sample(2**31 // (4 * 32 * 64 * 64) + 2), last_sample(1), 2**-7)
    torch.cuda.empty_cache()
