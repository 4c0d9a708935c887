"""Seeded combinations of every option, against a plain loop."""

import random

import pytest
import torch
from torch.utils._pytree import tree_leaves

import fastconvlstm
from fastconvlstm.functional.recurrent import to_hx
from tests.agreement import assert_same, with_gradients
from tests.nn import plain


def count_states(module):
    return 1 if hasattr(module, "reset_after") else 2


def draw_module(draw, suffix, device, **options):
    """Gives an LSTM or a GRU, and the shapes of a frame and of a state."""
    axes = draw.choice((1, 2, 2, 2, 3))

    def per_axis(*choices):
        return draw.choice([draw.choice(choices), tuple(draw.choices(choices, k=axes))])

    in_channels, hidden_channels = draw.randint(1, 4), draw.randint(1, 5)
    kernel_size = per_axis(1, 2, 3, 3)
    geometry = {
        "stride": per_axis(1, 2, 3),
        "padding": draw.choice(["valid", per_axis(0, 1, 2)]),
        "dilation": per_axis(1, 2),
    }
    geometry = {name: value for name, value in geometry.items() if draw.random() < 0.3}
    frame_shape = (in_channels, *(draw.randint(5, 6 if axes == 3 else 9) for _ in range(axes)))
    kernel = kernel_size if isinstance(kernel_size, tuple) else (kernel_size,) * axes
    probe = torch.zeros(frame_shape), torch.zeros(hidden_channels, in_channels, *kernel)
    state_shape = tuple(plain.convolve(*probe, "zeros", **geometry).shape)
    modes = ("replicate", "circular", "reflect")[: 2 + (min(state_shape[1:]) > 1)]
    name = draw.choice(("ConvLSTM", "ConvGRU"))
    if name == "ConvLSTM":
        options["peephole"] = draw.choice((False, True, state_shape[1:]))
    else:
        options["reset_after"] = draw.random() < 0.5
    module = getattr(fastconvlstm, name + suffix + ("1d", "", "3d")[axes - 1])(
        in_channels,
        hidden_channels,
        kernel_size,
        bias=draw.random() < 0.8,
        padding_mode=draw.choice(("zeros", "zeros", *modes)),
        activation=draw.choice(("tanh", "tanh", "relu")),
        gate_activation=draw.choice(("sigmoid", "sigmoid", "hard_sigmoid", "hard_sigmoid_keras2")),
        device=device,
        **geometry,
        **options,
    )
    for parameter in module.parameters():
        parameter.detach().add_(0.05 * torch.randn_like(parameter))
    return module, frame_shape, state_shape


def check_layer(seed, device, lengths):
    draw = random.Random(seed)
    flags = ("batch_first", "bidirectional", "return_sequences", "recompute")
    options = {name: draw.random() < 0.5 for name in flags}
    layer, frame_shape, state_shape = draw_module(
        draw, "", device, num_layers=draw.randint(1, 2), **options
    )
    batched, steps = draw.random() < 0.8, draw.choice(lengths)
    batch, stacked = draw.randint(1, 2) if batched else 1, len(layer._suffixes)
    frames = torch.randn(steps, batch, *frame_shape, device=device, requires_grad=True)
    shape = (count_states(layer), stacked, batch, *state_shape)
    state = torch.randn(shape, device=device, requires_grad=True)
    start = draw.choice(("zero", "zero", "state", "state", "decode"))

    def to_layout(sequence):
        if not batched:
            return sequence[:, 0]
        return sequence.transpose(0, 1) if layer.batch_first else sequence

    mask, arguments = torch.ones(steps, batch, dtype=torch.bool), {}
    if (kind := draw.choice((None, "lengths", "mask"))) == "lengths":
        arguments["lengths"] = [draw.randint(0, steps) for _ in range(batch)]
        mask = torch.arange(steps)[:, None] < torch.tensor(arguments["lengths"])
    elif kind == "mask":
        mask = torch.rand(steps, batch) < 0.7
        arguments["mask"] = to_layout(mask)
    frames.detach()[~mask] = torch.nan
    hx = None if start == "zero" else to_hx(state if batched else state[:, :, 0])
    input = None if start == "decode" else to_layout(frames)
    arguments["steps"] = steps if input is None else None

    output, final = plain.run(
        layer, None if input is None else frames, mask, *(0 * state if hx is None else state)
    )
    if layer.return_sequences:
        output = to_layout(output)
    elif not batched:
        output = output[0]
    expected = output, [each if batched else each[:, 0] for each in final]
    with torch.no_grad():
        assert_same(layer(input, hx, **arguments), expected)
    results = layer(input, hx, **arguments)
    assert all(each.is_contiguous() for each in tree_leaves(results))
    sources = frames, state, layer
    assert_same(with_gradients(results, sources), with_gradients(expected, sources))


@pytest.mark.too_slow_to_interpret
@pytest.mark.parametrize("seed", range(60))
def test_random_layers(seed, backend, device):
    check_layer(seed, device, lengths=(1, 3, 6, 18))


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@pytest.mark.parametrize("seed", [1, 2, 5])
def test_short_random_layers(seed, backend, device):
    check_layer(seed, device, lengths=(2,))


@pytest.mark.too_slow_to_interpret
@pytest.mark.parametrize("seed", range(24))
def test_random_cells(seed, backend, device):
    cell, frame_shape, state_shape = draw_module(random.Random(seed), "Cell", device)
    frame = torch.randn(frame_shape, device=device, requires_grad=True)
    zeros = torch.zeros(count_states(cell), *state_shape, device=device)
    expected = plain.step(cell, "", None, *plain.step(cell, "", frame, *zeros))
    if seed % 2:
        results = cell(None, cell(frame))
    else:
        results = [state[0] for state in tree_leaves(cell(None, cell(frame[None])))]
    assert_same(with_gradients(results, frame, cell), with_gradients(expected, frame, cell))
