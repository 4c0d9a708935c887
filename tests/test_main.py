import runpy

import pytest
import torch

from fastconvlstm.ops.rnn import passes
from fastconvlstm.ops.extension import native


def run_main():
    with pytest.raises(SystemExit) as caught:
        runpy.run_module("fastconvlstm", run_name="__main__")
    return caught.value.code


def test_the_installation_is_reported_and_checked(capsys):
    assert run_main() == 0
    report = capsys.readouterr().out
    assert torch.__version__.partition("+")[0] in report
    assert f"instruction set  {native.target()}" in report
    assert "ConvLSTM         ok" in report
    assert "tree CRF         ok" in report


@pytest.mark.parametrize("factor", [1.1, torch.nan])
def test_a_wrong_gradient_fails_the_check(capsys, monkeypatch, factor):
    def spoilt_backward(*call, backward=passes.backward):
        gradients = backward(*call)
        gradients.bias.mul_(factor)
        return gradients

    monkeypatch.setattr(passes, "backward", spoilt_backward)
    assert run_main() == 1
    assert "ConvLSTM         FAILED" in capsys.readouterr().out
