import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from fastconvlstm import SlowPathWarning, compat, explain
from fastconvlstm.ops.rnn import op
from tests.agreement import assert_same, with_gradients
from tests.compat.originals import JoinedCell, NdrplzStack

pytestmark = pytest.mark.filterwarnings(
    "ignore:Using padding='same' with even kernel", "ignore::fastconvlstm.SlowPathWarning"
)


@pytest.fixture
def frames():
    return torch.randn(2, 4, 3, 6, 7, requires_grad=True)


@pytest.mark.parametrize("bias", [True, False])
def test_a_seed_gives_the_original_weights_results_and_gradients(frames, bias):
    torch.manual_seed(1)
    original = NdrplzStack(3, [5, 4], [(3, 3), (5, 5)], bias)
    torch.manual_seed(1)
    model = compat.ConvLSTM(3, [5, 4], [(3, 3), (5, 5)], 2, True, bias, True)
    torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert_same(
        with_gradients(model(frames), frames, model),
        with_gradients(original(frames), frames, original),
    )


@pytest.mark.parametrize("kernel_size", [3, (2, 2), (4, 3), (1, 5)])
def test_checkpoints_go_both_ways(frames, kernel_size):
    original = NdrplzStack(3, [5], [kernel_size])
    model = compat.ConvLSTM(3, 5, kernel_size, 1, batch_first=True)
    model.load_state_dict(original.state_dict())
    assert_same(model(frames), original(frames))
    model = compat.ConvLSTM(3, 5, kernel_size, 1, batch_first=True)
    original.load_state_dict(model.state_dict())
    assert_same(model(frames), original(frames))


def test_time_first_input_gives_a_batch_first_output_of_the_last_layer():
    frames, original = torch.randn(4, 4, 3, 6, 7), NdrplzStack(3, [5, 5], [3, 3])
    model = compat.ConvLSTM(input_dim=3, hidden_dim=5, kernel_size=(3, 3), num_layers=2)
    model.load_state_dict(original.state_dict())
    outputs, states = model(input_tensor=frames)
    expected_outputs, expected_states = original(frames.transpose(0, 1))
    assert type(outputs) is type(states) is type(states[0]) is list
    assert outputs[0].is_contiguous()
    assert_same((outputs, states), (expected_outputs[-1:], expected_states[-1:]))


def test_a_passed_state_continues_the_sequence(frames):
    model = compat.ConvLSTM(3, [5, 4], 3, 2, batch_first=True, return_all_layers=True)
    _, middle = model(frames[:, :2], model._init_hidden(2, (6, 7)))
    assert_same(model(frames[:, 2:], hidden_state=middle)[1], model(frames)[1])


def test_the_cell_matches_the_original(frames):
    original, cell = JoinedCell(3, 5, 3, "conv", "ifog"), compat.ConvLSTMCell(3, 5, (3, 3), True)
    cell.load_state_dict(original.state_dict())
    state = expected = cell.init_hidden(2, (6, 7))
    for frame in frames.unbind(1):
        state, expected = cell(input_tensor=frame, cur_state=state), original(frame, expected)
    assert_same(with_gradients(state, frames, cell), with_gradients(expected, frames, original))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_weights_work(frames, dtype):
    model = compat.ConvLSTM(3, 5, 3, 1, batch_first=True)
    expected = model(frames)
    results = model.to(dtype)(frames.to(dtype))
    assert results[0][0].dtype == model.cell_list[0].init_hidden(1, (2, 2))[0].dtype == dtype
    assert_same(results, expected, 2 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, torch.bool, torch.float16])
def test_narrower_input_is_promoted_as_in_the_original(dtype):
    original, model = NdrplzStack(3, [5], [3]), compat.ConvLSTM(3, 5, 3, 1, batch_first=True)
    model.load_state_dict(original.state_dict())
    frames, state = torch.randint(2, (2, 4, 3, 6, 7)).to(dtype), torch.randn(2, 2, 5, 6, 7)
    assert_same(model(frames), original(frames.float()))
    cells = model.cell_list[0], original.cell_list[0]
    for call in ((frames[:, 0], tuple(state)), (frames[:, 0].float(), tuple(state.half()))):
        assert_same(*(cell(*call) for cell in cells))


def test_a_state_may_be_stacked_and_c_may_broadcast_as_in_the_original(frames):
    original, cell = JoinedCell(3, 5, 3, "conv", "ifog"), compat.ConvLSTMCell(3, 5, 3)
    cell.load_state_dict(original.state_dict())
    stacked = torch.randn(2, 2, 5, 6, 7)
    for state in (stacked, (stacked[0], torch.randn(5, 1, 1))):
        assert_same(cell(frames[:, 0], state), original(frames[:, 0], state))
    with pytest.raises(ValueError, match=r"c_0: expected shape \(2, 5, 6, 7\)"):
        cell(frames[:, 0], (stacked[0], stacked[1, :, :4]))


def test_the_older_signature_starts_with_the_input_size(frames):
    original = NdrplzStack(3, [5, 4], [3, 3])
    sizes = {"input_dim": 3, "hidden_dim": [5, 4], "kernel_size": (3, 3), "num_layers": 2}
    for model in (
        compat.ConvLSTM((6, 7), 3, [5, 4], (3, 3), 2, True, True, True),
        compat.ConvLSTM(input_size=(6, 7), batch_first=True, return_all_layers=True, **sizes),
    ):
        model.load_state_dict(original.state_dict())
        assert_same(model(frames, model._init_hidden(2)), original(frames))
    cell = compat.ConvLSTMCell((6, 7), 3, 5, (3, 3), False)
    assert (cell.height, cell.conv.bias, cell.init_hidden(2)[1].shape) == (6, None, (2, 5, 6, 7))


def test_a_cell_that_cannot_be_fused_says_so(frames):
    model = compat.ConvLSTM(3, 5, 3, 1, batch_first=True)
    prune.l1_unstructured(model.cell_list[0].conv, "weight", 0.5)
    with pytest.warns(SlowPathWarning, match="has hooks"), explain() as routes:
        model(frames)
    assert [route.backend for route in routes] == ["torch"] * 4


def test_the_kernels_get_one_call_and_views_of_the_weight(frames, monkeypatch):
    calls, run = [], op.conv_rnn.run_directly
    monkeypatch.setattr(op.conv_rnn, "run_directly", lambda *call: calls.append(call) or run(*call))
    model = compat.ConvLSTM(3, 5, 3, 1, batch_first=True)
    model(frames)
    ((operands, options),) = calls
    assert (options.backend, options.steps) == ("cpu", 4)
    assert operands.weight_ih._base is operands.weight_hh._base is model.cell_list[0].conv.weight


def dilate(cell):
    cell.conv.dilation, cell.conv.padding = (2, 2), (2, 2)


@pytest.mark.parametrize(
    "alter",
    [
        lambda cell: prune.l1_unstructured(cell.conv, "weight", 0.5),
        lambda cell: nn.utils.spectral_norm(cell.conv),
        lambda cell: parametrizations.weight_norm(cell.conv),
        lambda cell: cell.register_forward_hook(lambda _, __, state: (2 * state[0], state[1])),
        lambda cell: setattr(cell, "conv", nn.Sequential(cell.conv, nn.GroupNorm(2, 20))),
        lambda cell: setattr(cell.conv, "padding_mode", "circular"),
        dilate,
    ],
)
def test_changes_to_a_cell_are_obeyed(frames, alter):
    found = []
    for make in (lambda: compat.ConvLSTM(3, 5, 3, 1, True), lambda: NdrplzStack(3, [5], [3])):
        torch.manual_seed(1)
        model = make()
        alter(model.cell_list[0])
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.add_(0.01)
        found.append(with_gradients(model(frames), frames, model))
    assert_same(*found)


def test_it_compiles_whole(frames):
    model = compat.ConvLSTM(3, [5, 4], 3, 2)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_same(with_gradients(compiled(frames), model), with_gradients(model(frames), model))


def test_wrong_arguments_are_named(frames):
    with pytest.raises(ValueError, match=r"hidden_dim: expected .* per layer \(3\), got \[5, 4\]"):
        compat.ConvLSTM(3, [5, 4], 3, 3)
    model = compat.ConvLSTM(3, 5, 3, 2, batch_first=True)
    _, only_last = model(frames)
    with pytest.raises(ValueError, match=r"hidden_state: expected .* each of 2 layers .* got 1"):
        model(frames, only_last)
    with pytest.raises(TypeError, match=r"hidden_state: expected a list .* got a list of tensors"):
        model(frames, only_last[0])
    with pytest.raises(ValueError, match=r"input_tensor: expected .* got \(4, 3, 6, 7\)"):
        model(frames[0])
