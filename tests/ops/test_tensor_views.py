"""How the extension reads tensors that it cannot use as they lie."""

import pytest
import torch

from fastconvlstm.functional import conv_lstm, tree_crf_log_partition

CHAIN = torch.arange(4) - 1


def run_layer(values):
    weights = torch.linspace(-1, 1, 8 * 5 * 9).view(8, 5, 3, 3)
    return conv_lstm(values.view(1, 2, 3, 4, 5), weights[:, :3], weights[:, 3:])[0]


def run_crf(values):
    return tree_crf_log_partition(values.view(6, 4, 5), torch.eye(5), CHAIN)


def lazily_negated(values):
    return torch._neg_view(-values)


def misaligned(values):
    memory = bytearray(1) + values.numpy().tobytes()
    return torch.frombuffer(memory, dtype=values.dtype, offset=1)


@pytest.mark.parametrize("run", [run_layer, run_crf])
@pytest.mark.parametrize("disguise", [lazily_negated, misaligned])
def test_a_tensor_gives_its_values_however_it_is_stored(run, disguise):
    values = torch.randn(120)
    torch.testing.assert_close(run(disguise(values)), run(values), rtol=0, atol=0)


@pytest.mark.parametrize("run", [run_layer, run_crf])
def test_a_call_leaves_the_storage_resizable(run):
    values = torch.randn(120)
    run(values)
    assert values.untyped_storage().resizable()


def test_a_tensor_whose_storage_was_freed_is_refused():
    weight_ih, emissions = torch.ones(4, 1, 3), torch.ones(1, 4, 2)
    weight_ih.untyped_storage().resize_(0)
    emissions.untyped_storage().resize_(0)
    with pytest.raises((ValueError, RuntimeError), match=r"freed|allocated"):
        conv_lstm(torch.ones(1, 1, 1, 4), weight_ih, torch.ones(4, 1, 3))
    with pytest.raises((ValueError, RuntimeError), match=r"emissions|allocated"):
        tree_crf_log_partition(emissions, torch.eye(2), CHAIN)
