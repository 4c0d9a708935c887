"""Sizes and memory at their extremes."""

import numpy as np
import pytest
import torch

from fastconvlstm.ops.extension import native
from fastconvlstm.ops.rnn.problem import Operands, Options, Results
from tests.ops.rnn.cases import Case, check_against_reference, evaluate, make_call


@pytest.mark.usefixtures("each_cpu_schedule")
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_offsets_past_two_to_the_31(axis):
    operands, options = make_call(Case(steps=2, in_channels=2), "cpu")
    input = operands.input.detach()
    strides = list(input.stride())
    strides[axis] = 2**31 + 8
    # Only the pages that are written take up memory.
    memory = torch.from_numpy(np.empty(2**31 + 1000, np.float32))
    spread_out = memory.as_strided(input.shape, strides).copy_(input).requires_grad_()
    incoming = {"output": torch.randn(2, *operands.state_shape(options))}
    found = evaluate(operands._replace(input=spread_out), options, incoming)
    torch.testing.assert_close(found, evaluate(operands, options, incoming), rtol=0, atol=0)


@pytest.mark.parametrize("offset", [1, 4])
def test_misaligned_operands(offset):
    def shifted(tensor):
        memory = bytearray(offset + 4 * tensor.numel())
        flat = torch.frombuffer(memory, dtype=torch.float32, offset=offset)
        memory[offset:] = tensor.detach().numpy().tobytes()
        return flat.view(tensor.shape).requires_grad_()

    operands, options = make_call(Case(peephole="channel"), "cpu")
    moved = Operands(*map(shifted, operands[:-1]), None)
    incoming = {"h_n": torch.randn(operands.state_shape(options))}
    found = evaluate(moved, options, incoming)
    torch.testing.assert_close(found, evaluate(operands, options, incoming), rtol=0, atol=0)


def zeros(*shape):
    return torch.zeros(()).expand(shape)


def call_natively(map_size=(4, 4), saved=None, **changes):
    """A direct call of the extension, on expanded tensors that take no memory."""
    options = Options("cpu", 1, torch.float32, torch.float32)
    operands = Operands(
        zeros(1, 1, 2, *map_size), zeros(4, 2, 3, 3), zeros(4, 1, 3, 3), *[None] * 5
    )
    options, operands, results = (
        fields._replace(**{name: changes[name] for name in changes.keys() & fields._fields})
        for fields in (options, operands, Results(None, None))
    )
    native.rnn.forward(native.rnn.Options(options), operands, results, saved, None, 2, False)


@pytest.mark.usefixtures("each_cpu_schedule")
@pytest.mark.parametrize("map_size", [(2**19, 2**20), (2**29, 2**29)])
def test_a_workspace_that_cannot_be_had_is_a_memory_error(map_size):
    native.workspace_peak(reset=True)
    with pytest.raises(MemoryError):
        call_natively(map_size)
    # The smaller call gets as far as asking for its memory, and the larger is refused before that.
    assert (native.workspace_peak() > 2**40) == (map_size[0] == 2**19)
    check_against_reference(*make_call(Case(), "cpu"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"steps": 2}, "input: expected size 2"),
        ({"input": zeros(1, 0, 2, 4, 4)}, "batch: expected at least 1"),
        ({"input": zeros(1, 1, 2)}, "map: expected 1 to 3 axes"),
        ({"h_0": zeros(1, 1, 4, 5)}, "h_0: expected size 16"),
        ({"h_0": zeros(1)}, "h_0: expected at least 2 axes"),
        ({"weight_ih": zeros(4, 2, 5, 5)}, "weight_ih: expected size 9"),
        ({"activation": "gelu"}, "activation"),
        ({"gate_order": "iffo"}, "gate_order"),
        ({"cell": "rnn"}, "cell"),
        ({"map_size": (1, 16), "padding_mode": "reflect"}, "padding_mode"),
        ({"bias": np.zeros(4)}, "bias: expected a tensor"),
        ({"input": None}, "input: expected a tensor"),
        ({"h_n": torch.zeros(1, 1, 4, 4).double()}, "h_n: expected a plain, aligned tensor"),
        ({"saved": torch.zeros(3)}, "saved: expected size"),
        ({"stride": (0, 1), "dilation": (1, 1)}, "stride: expected at least 1"),
    ],
)
def test_the_extension_checks_its_own_arguments(changes, message):
    with pytest.raises(ValueError, match=message):
        call_natively(**changes)
