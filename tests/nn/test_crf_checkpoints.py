"""State dicts that the first release saved still load, and give what they gave then."""

from pathlib import Path

import pytest
import torch

from fastconvlstm import TreeCRF
from fastconvlstm.compat import CRF

# Tiny random layers, each saved with its inputs and results. The file is never written again.
STORED = Path(__file__).parent / "first_release" / "crf.pt"
PARENTS = [2, 2, -1, 0]
LAYERS = {
    "per edge": lambda: TreeCRF([2, 3, 3, 1], PARENTS, allowed=torch.ones(4, 3, 3).bool()),
    "shared": lambda: TreeCRF(3, PARENTS, shared_transitions=True),
    "tree per sample": lambda: TreeCRF(3),
    "constrained later": lambda: TreeCRF(3, PARENTS),
    "pytorch-crf": lambda: CRF(3),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_stored_state_dict_keeps_its_meaning(name):
    stored, crf = torch.load(STORED, weights_only=True)[name], LAYERS[name]()
    crf.load_state_dict(stored["state"])
    torch.testing.assert_close(crf.state_dict(), stored["state"], rtol=0, atol=0)

    emissions, structure, expected = stored["emissions"], stored["structure"], stored["results"]
    loss = crf(emissions, stored["labels"], reduction="none", **structure)
    torch.testing.assert_close(loss, expected.pop("loss"))
    for method, result in expected.items():
        torch.testing.assert_close(getattr(crf, method)(emissions, **structure), result)
