"""Behaviour that users count on, and that other ConvLSTM libraries get wrong."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import fastconvlstm
from fastconvlstm import ConvLSTM, ConvLSTMCell, functional
from tests.agreement import assert_same, random_loss, with_gradients
from tests.compat.originals import JoinedCell
from tests.nn import plain

without_triton = pytest.mark.parametrize("backend", ["reference", "cpu"], indirect=True)


def make_frames(steps=4, batch=2, map_size=(6, 7), device="cpu"):
    return torch.randn(steps, batch, 3, *map_size, device=device, requires_grad=True)


def run_plainly(layer, frames):
    stacked = layer.num_layers * (1 + layer.bidirectional)
    zeros = frames.new_zeros(stacked, frames.shape[1], 5, *frames.shape[3:])
    return plain.run(layer, frames, torch.ones(frames.shape[:2], dtype=torch.bool), zeros, zeros)


def test_parameters_have_the_documented_names_shapes_and_values():
    layer = ConvLSTM(3, 5, (3, 1), 2, bidirectional=True, peephole=True)
    expected = {}
    for suffix, channels in (("l0", 3), ("l0_reverse", 3), ("l1", 10), ("l1_reverse", 10)):
        expected[f"weight_ih_{suffix}"] = (20, channels, 3, 1)
        expected[f"weight_hh_{suffix}"] = (20, 5, 3, 1)
        expected[f"bias_{suffix}"] = (20,)
        expected[f"weight_peephole_{suffix}"] = (15,)
    assert {name: value.shape for name, value in layer.state_dict().items()} == expected
    assert layer.bias_l1.tolist() == [0] * 5 + [1] * 5 + [0] * 10
    assert layer.weight_hh_l1.abs().max().item() == pytest.approx((6 / 75) ** 0.5, rel=0.05)
    assert not layer.weight_peephole_l1.any()
    assert list(ConvLSTMCell(3, 5).state_dict()) == ["weight_ih", "weight_hh", "bias"]
    assert list(ConvLSTM(0, 5, bias=False).state_dict()) == ["weight_hh_l0"]


def test_repr_shows_what_differs_from_the_defaults():
    assert (
        repr(ConvLSTMCell(3, 5, 1, bias=False))
        == "ConvLSTMCell(3, 5, kernel_size=(1, 1), bias=False)"
    )
    assert repr(ConvLSTM(3, 5, stride=2)) == "ConvLSTM(3, 5, kernel_size=(3, 3), stride=2)"


def test_one_pixel_is_an_lstm():
    lstm, layer = (
        nn.LSTM(3, 5, 2, False, bidirectional=True),
        ConvLSTM(3, 5, 1, 2, bias=False, bidirectional=True),
    )
    layer.load_state_dict({name: each[..., None, None] for name, each in lstm.state_dict().items()})
    frames, state = torch.randn(4, 2, 3), torch.randn(2, 4, 2, 5)
    output, final = layer(frames[..., None, None], tuple(state[..., None, None]))
    assert_same([each[..., 0, 0] for each in (output, *final)], lstm(frames, tuple(state)))


@pytest.mark.too_slow_to_interpret
def test_a_sequence_in_one_call_in_two_and_step_by_step(backend, device):
    layer, cell = ConvLSTM(3, 5, device=device), ConvLSTMCell(3, 5, device=device)
    cell.load_state_dict({name[:-3]: value for name, value in layer.state_dict().items()})
    frames = make_frames(device=device)
    whole = with_gradients(layer(frames), frames, layer)

    first, state = layer(frames[:2])
    second, state = layer(frames[2:], state)
    assert_same(with_gradients((torch.cat([first, second]), state), frames, layer), whole)

    outputs, state = [], None
    for frame in frames:
        state = cell(frame, state)
        outputs.append(state[0])
    results = torch.stack(outputs), [each[None] for each in state]
    assert_same(with_gradients(results, frames, cell), whole)


@pytest.mark.parametrize("batched", [True, False])
@pytest.mark.parametrize("return_sequences", [True, False])
def test_the_functional_call_is_one_direction_of_a_layer(batched, return_sequences):
    options = {"batch_first": True, "stride": 2, "return_sequences": return_sequences}
    layer = ConvLSTM(3, 5, bidirectional=True, **options)
    frames, lengths = (make_frames(2, 4), [4, 3]) if batched else (make_frames(1, 4)[0], 3)
    weights = layer.weight_ih_l0_reverse, layer.weight_hh_l0_reverse, layer.bias_l0_reverse
    output, (h_n, c_n) = layer(frames, lengths=lengths)
    results = functional.conv_lstm(frames, *weights, lengths=lengths, reverse=True, **options)
    assert_same(results, (output[..., 5:, :, :], h_n[1], c_n[1]))
    assert results[0].data_ptr() != results[1][0].data_ptr()


@pytest.mark.too_slow_to_interpret
def test_a_loss_on_the_final_cell_reaches_every_frame(backend, device):
    layer, frames = ConvLSTM(3, 5, device=device), make_frames(device=device)
    _, gradients = with_gradients(layer(frames)[1][1], frames, layer)
    assert gradients[0].all()
    assert_same(gradients, with_gradients(run_plainly(layer, frames)[1][1], frames, layer)[1])


@pytest.mark.too_slow_to_interpret
def test_samples_of_different_lengths_run_as_if_alone(backend, device):
    layer, frames = ConvLSTM(3, 5, bidirectional=True, device=device), make_frames(device=device)
    frames.detach()[2:, 1] = torch.nan
    output, (h_n, c_n) = layer(frames, lengths=torch.tensor([4, 2]))
    assert not output[2:, 1].any()
    together = [(output[:n, i], h_n[:, i], c_n[:, i]) for i, n in enumerate((4, 2))]
    alone = [layer(frames[:, 0]), layer(frames[:2, 1])]
    assert_same(with_gradients(together, frames, layer), with_gradients(alone, frames, layer))


def test_a_masked_frame_is_as_if_deleted(backend, device):
    layer, frames = ConvLSTM(3, 5, device=device), make_frames(device=device)
    mask = torch.tensor([True, False, True, True])
    output, state = layer(frames, mask=mask[:, None].expand(4, 2))
    assert not output[1].any()
    assert_same((output[mask], state), layer(frames[mask]))


@pytest.mark.parametrize("lengths", [[4, 3, 1], [2, 4, 3]])
def test_a_packed_sequence_gives_a_packed_output(lengths):
    layer, frames = ConvLSTM(3, 5, 3, 2, bidirectional=True), make_frames(batch=3)
    state = tuple(torch.randn(2, 4, 3, 5, 6, 7))
    padded, expected_state = layer(frames, state, lengths=lengths)
    expected = pack_padded_sequence(padded, lengths, enforce_sorted=lengths[0] == 4)
    layer.batch_first = True  # Which a packed sequence ignores.
    packed = pack_padded_sequence(frames, lengths, enforce_sorted=lengths[0] == 4)
    output, final = layer(packed, state)
    assert isinstance(output, PackedSequence)
    torch.testing.assert_close(output[1:], expected[1:])
    assert_same(
        with_gradients((output.data, final), frames, layer),
        with_gradients((expected.data, expected_state), frames, layer),
    )


@pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
@pytest.mark.parametrize("kernel_size", [3, (2, 2), (4, 3), (1, 5)])
def test_any_kernel_pads_as_torch_does(backend, device, kernel_size):
    cell = ConvLSTMCell(3, 5, kernel_size, bias=False, device=device)
    original = JoinedCell(3, 5, kernel_size, "conv", "ifgo", bias=False).to(device)
    original.conv.weight.data = torch.cat([cell.weight_ih, cell.weight_hh], 1)
    frame, state = make_frames(device=device)[0], tuple(torch.randn(2, 2, 5, 6, 7, device=device))
    assert_same(cell(frame, state), original(frame, state))


def test_axes_are_not_confused_when_batch_and_steps_are_equal():
    layer, frames = ConvLSTM(3, 5), make_frames(batch=4)
    output, state = expected = run_plainly(layer, frames)
    assert_same(layer(frames), expected)
    layer.batch_first = True
    assert_same(layer(frames.transpose(0, 1)), (output.transpose(0, 1), state))


def test_one_module_takes_maps_of_any_size():
    layer = ConvLSTM(3, 5)
    for map_size in ((6, 7), (9, 5), (6, 7)):
        frames = make_frames(map_size=map_size)
        assert_same(layer(frames), run_plainly(layer, frames))


@pytest.mark.parametrize("options", [{}, {"stride": 2}])
def test_an_empty_batch(options):
    layer = ConvLSTM(3, 5, **options)
    (output, _), gradients = with_gradients(layer(make_frames(batch=0), lengths=[]), layer)
    assert output.shape[:3] == (4, 0, 5)
    assert not any(gradient.any() for gradient in gradients)


@without_triton
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_module_cast_to_16_bits(backend, dtype):
    layer, frames = ConvLSTM(3, 5, 3, 2), make_frames()
    expected = with_gradients(layer(frames), layer)
    output, (h_n, c_n) = results = layer.to(dtype)(frames.to(dtype))
    assert output.dtype == h_n.dtype == c_n.dtype == dtype
    assert_same(with_gradients(results, layer), expected, 2 * torch.finfo(dtype).eps)
    assert layer(frames.to(dtype), (h_n, c_n.float()))[1][1].dtype == torch.float32


@without_triton
@pytest.mark.parametrize("options", [{}, {"stride": 2, "recompute": True}])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_keeps_the_cell_in_float32(backend, dtype, options):
    layer, frames = ConvLSTM(3, 5, 3, 2, peephole=True, **options), make_frames(6)
    expected = with_gradients(layer(frames, layer(frames)[1]), frames, layer)
    with torch.autocast("cpu", dtype):
        output, (h_n, c_n) = results = layer(frames, layer(frames)[1])
    assert (output.dtype, h_n.dtype, c_n.dtype) == (dtype, dtype, torch.float32)
    assert_same(with_gradients(results, frames, layer), expected, 2 * torch.finfo(dtype).eps)


def test_autocast_leaves_float64_alone():
    layer, frames = ConvLSTM(3, 5, dtype=torch.float64), make_frames().double()
    with torch.autocast("cpu"):
        results = layer(frames)
    assert_same(results, run_plainly(layer, frames), 1e-12)


@pytest.mark.parametrize("backend", ["reference"], indirect=True)
def test_a_long_sequence_is_not_rounded_more_in_inference(backend):
    layer = ConvLSTM(3, 5, 3, 2, return_sequences=False, dtype=torch.bfloat16)
    frames = make_frames(35).bfloat16()
    with torch.no_grad():
        output, (h_n, c_n) = results = layer(frames)
    assert_same(results, layer(frames), 0)
    assert output.dtype == h_n.dtype == c_n.dtype == torch.bfloat16


@pytest.mark.parametrize("peephole", [True, (6, 7)])
def test_peepholes_train_and_survive(peephole):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layer = ConvLSTM(3, 5, peephole=peephole).to(device, torch.float64)
    frames = make_frames(device=device).double()
    random_loss(layer(frames)).backward()
    torch.optim.SGD(layer.parameters(), 0.01).step()
    assert layer.weight_peephole_l0.all()
    file = io.BytesIO()
    torch.save(layer.state_dict(), file)
    loaded = ConvLSTM(3, 5, peephole=peephole, device=device, dtype=torch.float64)
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert_same(loaded(frames), layer(frames), 0)


def step_with_fused_adam(layer):
    random_loss(layer(make_frames())).backward()
    torch.optim.Adam(layer.parameters(), 0.1, fused=True).step()


@pytest.mark.parametrize("steps", [1, 4])
@pytest.mark.parametrize(
    "duplicate", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.weight_ih_l0.data.mul_(2),
        lambda layer: layer.weight_ih_l0.data[7, 1, 2, 0].add_(1),
        lambda layer: setattr(layer.weight_hh_l0, "data", torch.randn(20, 5, 3, 3)),
        lambda layer: layer.load_state_dict(ConvLSTM(3, 5).state_dict()),
        step_with_fused_adam,
    ],
)
def test_weights_are_never_stale(steps, duplicate, change):
    original, frames = ConvLSTM(3, 5), make_frames(steps, map_size=(12, 12))
    with_gradients(original(frames), frames)
    changed = duplicate(original)
    with_gradients(changed(frames), frames)
    change(changed)
    for layer in (changed, original):
        expected = with_gradients(run_plainly(layer, frames), frames)
        assert_same(with_gradients(layer(frames), frames), expected)


def test_dropout_acts_in_training_and_follows_the_seed():
    layer, frames = ConvLSTM(3, 5, 3, 2, dropout=0.5), make_frames()

    def run(seed):
        torch.manual_seed(seed)
        return layer(frames)[0]

    dropped = run(1)
    assert torch.equal(run(1), dropped)
    assert not torch.allclose(run(2), dropped)
    assert dropped.all()  # The last layer's output is left alone.
    layer.eval()
    assert not torch.allclose(run(1), dropped)
    assert_same(run(1), run_plainly(layer, frames)[0])


@without_triton
@pytest.mark.parametrize(
    "options", [{}, {"batch_first": True}, {"return_sequences": False}, {"peephole": True}]
)
def test_results_may_be_changed_in_place(backend, options):
    layer, frames = ConvLSTM(3, 5, **options), make_frames()
    output, state = layer(frames)
    expected = with_gradients([2 * each for each in (output, *state)], frames, layer)
    output, state = layer(frames)
    doubled = [each.mul_(2) for each in (output, *state)]
    layer(frames + 1)
    assert_same(with_gradients(doubled, frames, layer), expected, 1e-6)
    assert not any(each.detach_().requires_grad for each in doubled)


@without_triton
def test_a_cells_state_may_be_reset_in_place(backend):
    cell, frames = ConvLSTMCell(3, 5, peephole=True), make_frames()
    state = cell(frames[0])
    for each in state:
        each[0] = 0
    results = cell(frames[1], state)
    kept = torch.tensor([0.0, 1.0]).view(2, 1, 1, 1)
    expected = cell(frames[1], [kept * each for each in cell(frames[0])])
    assert_same(with_gradients(results, frames, cell), with_gradients(expected, frames, cell))


def test_training_follows_the_reference():
    histories = []
    for name in ("reference", "cpu"):
        torch.manual_seed(1)
        layer, frames = ConvLSTM(3, 3, 3, 2), make_frames(map_size=(12, 12)).detach()
        optimiser, losses = torch.optim.Adam(layer.parameters(), 0.02), []
        for _ in range(25):
            with fastconvlstm.backend(name):
                loss = (layer(frames)[0] - 0.3 * frames.tanh()).square().mean()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
        histories.append(losses)
    assert histories[1] == pytest.approx(histories[0], rel=1e-3)
    assert histories[1][-1] < 0.6 * histories[1][0]
