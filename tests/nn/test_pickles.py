"""Whole modules that the first release pickled still load, and give what they gave then."""

from pathlib import Path

import pytest
import torch

from tests.agreement import assert_same

# Tiny random modules, each with its arguments and results. The file is never written again.
STORED = Path(__file__).parent / "first_release" / "modules.pt"


@pytest.mark.parametrize(
    "name", ["ConvLSTM", "ConvLSTMCell", "compat.ConvLSTM", "TreeCRF", "compat.CRF"]
)
def test_a_pickled_module_keeps_its_meaning(name):
    module, arguments, expected = torch.load(STORED, weights_only=False)[name]
    assert_same(module(*arguments), expected)
    module.load_state_dict(module.state_dict())
    assert_same(module(*arguments), expected)
    assert type(module).__name__ in repr(module)
