"""A wrong argument is named, with what was expected and what came."""

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

import fastconvlstm
from fastconvlstm import ConvLSTM, ConvLSTMCell, functional

FRAMES = torch.zeros(4, 2, 3, 6, 7)
STATE = torch.zeros(1, 2, 5, 6, 7)
MASK = torch.ones(4, 2, dtype=torch.bool)


def raises(message):
    return pytest.raises((TypeError, ValueError), match=message)


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("in_channels", -1, "at least 0"),
        ("hidden_channels", 0, "at least 1"),
        ("hidden_channels", [5, 4], "an int"),
        ("kernel_size", 2.5, "an int"),
        ("kernel_size", (3, 3, 3), "an int or 2 ints"),
        ("num_layers", True, "an int"),
        ("dropout", 1.5, "a probability from 0 to 1"),
        ("dropout", "half", "a probability"),
        ("stride", 0, "at least 1"),
        ("padding", "full", "one of"),
        ("padding", -1, "at least 0"),
        ("dilation", None, "an int"),
        ("padding_mode", "wrap", "one of"),
        ("peephole", (6,), "an int or 2 ints"),
        ("activation", torch.tanh, "one of"),
        ("gate_activation", "hardsigmoid", "one of"),
        ("dtype", torch.int64, "one of"),
    ],
)
def test_constructor(name, value, expected):
    with raises(f"^{name}: expected {expected}") as caught:
        ConvLSTM(**{"in_channels": 3, "hidden_channels": 5, name: value})
    assert str(caught.value).endswith(f"got {value!r}")


def test_dropout_that_would_do_nothing_warns():
    with pytest.warns(UserWarning, match="num_layers=1"):
        ConvLSTM(3, 5, dropout=0.5)


@pytest.mark.parametrize("options", [{}, {"dilation": 2}])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input": FRAMES.numpy()}, "input: expected a tensor, got ndarray"),
        ({"input": FRAMES.to_sparse()}, "input: expected a dense tensor"),
        ({"input": FRAMES[0, 0]}, r"input: .*steps, batch, channels, height, width.* \(3, 6, 7\)"),
        ({"input": FRAMES.movedim(2, -1)}, "input: expected 3 channels, got 6"),
        ({"input": FRAMES[:0]}, "input: expected at least one step, got 0"),
        ({"input": FRAMES[..., :0]}, "input: expected a map of at least 1 .* got 0"),
        ({"input": FRAMES.double()}, "input: expected .* torch.float32, got torch.float64"),
        ({"input": FRAMES.byte()}, "input: expected .* torch.float32, got torch.uint8"),
        ({"input": FRAMES.to("meta")}, "input: expected a tensor on cpu, got one on meta"),
        ({"input": None}, "hx: expected a state to decode from"),
        ({"input": None, "hx": (STATE, STATE)}, "steps: expected a number of steps"),
        ({"input": None, "hx": (STATE, STATE), "steps": 0}, "steps: expected at least 1, got 0"),
        ({"input": None, "hx": (STATE, STATE), "steps": 2.0}, "steps: expected an int, got 2.0"),
        ({"steps": 3}, "steps: expected None or the input's 4, got 3"),
        ({"hx": STATE}, r"hx: expected a pair of tensors \(h_0, c_0\), got Tensor"),
        ({"hx": [(STATE, STATE)]}, "hx: expected a pair .* got 1 item"),
        ({"hx": (STATE, 0)}, "c_0: expected a tensor, got int"),
        ({"hx": (STATE[0], STATE[0])}, r"h_0: .*layers \* directions = 1.* got \(2, 5, 6, 7\)"),
        ({"hx": (STATE, STATE.repeat(2, 1, 1, 1, 1))}, r"c_0: .* = 1.* got \(2, 2, 5, 6, 7\)"),
        (
            {"hx": (STATE[:, :1], STATE)},
            r"h_0: expected shape \(2, 5, 6, 7\) .* got \(1, 5, 6, 7\)",
        ),
        ({"hx": (STATE, STATE.half())}, "c_0: expected .* torch.float32, got torch.float16"),
        ({"hx": (STATE.to("meta"), STATE)}, "h_0: expected a tensor on cpu, got one on meta"),
        ({"input": FRAMES[:, 0], "hx": (STATE, STATE)}, "h_0: .* in an unbatched call"),
        ({"mask": MASK.T}, r"mask: expected shape \(4, 2\) .* got \(2, 4\)"),
        ({"mask": MASK.float()}, "mask: expected dtype torch.bool, got torch.float32"),
        ({"mask": MASK, "lengths": [4, 4]}, "mask: expected None, since lengths is given"),
        ({"lengths": [4]}, r"lengths: expected shape \(2,\) .* got \(1,\)"),
        ({"lengths": [5, 1]}, "lengths: expected values from 0 to 4, got 5"),
        ({"lengths": torch.tensor([4, -1])}, "lengths: expected values from 0 to 4, got -1"),
        ({"lengths": [4.0, 1.5]}, "lengths: expected dtype torch.int64 .* got torch.float32"),
        ({"lengths": "42"}, "lengths: expected a tensor or ints, got '42'"),
        ({"input": pack_sequence([FRAMES[:, 0]]), "lengths": [4]}, "lengths: .* input is packed"),
        ({"input": pack_sequence([FRAMES[:, 0, 0]])}, r"input: expected packed .* got \(6, 7\)"),
    ],
)
def test_call(options, arguments, message):
    with raises(message):
        ConvLSTM(3, 5, **options)(**{"input": FRAMES, **arguments})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"in_channels": 0}, "input: expected None, since in_channels is 0"),
        ({"peephole": (7, 6)}, r"peephole: expected shape \(15, 6, 7\) .* got \(15, 7, 6\)"),
        ({"kernel_size": 7, "padding": "valid"}, r"input: .* at least 7 on axis 0 .* got \(6, 7\)"),
        ({"kernel_size": 13, "padding_mode": "reflect"}, "input: .* at least 7 .* got 6"),
        ({"padding": 7, "padding_mode": "circular"}, "input: .* at least 7 .* got 6"),
    ],
)
def test_options_that_do_not_fit_the_input(options, message):
    with raises(message):
        ConvLSTM(**{"in_channels": 3, "hidden_channels": 5, **options})(FRAMES)


@pytest.mark.parametrize(
    ("input", "hx", "message"),
    [
        (FRAMES, None, r"input: .*\(batch, channels, height, width\).* got \(4, 2, 3, 6, 7\)"),
        (FRAMES[0].double(), None, "input: expected .* torch.float32, got torch.float64"),
        ([1], None, "input: expected a tensor, got list"),
        (FRAMES[0], (STATE, STATE), r"h_0: expected shape .* got \(1, 2, 5, 6, 7\)"),
        (FRAMES[0], STATE[0], "hx: expected a pair of tensors"),
        (FRAMES[0], (STATE[0], STATE[0, ..., 1:]), r"c_0: expected shape \(2, 5, 6, 7\)"),
        (None, None, "hx: expected a state to decode from"),
    ],
)
def test_cell_call(input, hx, message):
    cell = ConvLSTMCell(3, 5)
    cell(FRAMES[0], cell(FRAMES[0]))  # A call that passed must not vouch for a similar one.
    with raises(message):
        cell(input, hx)


def test_functional_call():
    weight_ih, weight_hh = torch.zeros(20, 3, 3, 3), torch.zeros(20, 5, 3, 3)
    with raises(r"weight_hh: expected shape .* got \(20, 3, 3, 3\)"):
        functional.conv_lstm(FRAMES, weight_hh, weight_ih)
    with raises("weight_hh: expected dtype .* got torch.int64"):
        functional.conv_lstm(FRAMES, weight_ih, weight_hh.long())
    with raises("bias: expected a tensor, got bool"):
        functional.conv_lstm(FRAMES, weight_ih, weight_hh, True)
    with raises(r"activation: expected one of .* got \['relu'\]"):
        functional.conv_lstm(FRAMES, weight_ih, weight_hh, activation=["relu"])
    with raises("input: expected dtype .* got torch.float64"), torch.autocast("cpu"):
        functional.conv_lstm(FRAMES.double(), weight_ih, weight_hh)


def test_backend():
    with raises("name: expected one of .* got 'cuda'"), fastconvlstm.backend("cuda"):
        pass
    with raises("expected tensors on the CPU, got meta"), fastconvlstm.backend("cpu"):
        ConvLSTM(3, 5, device="meta")(FRAMES.to("meta"))
