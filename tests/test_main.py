import pytest
import torch

import fastconvlstm
from fastconvlstm import __main__ as self_check
from fastconvlstm.ops.extension import native
from fastconvlstm.ops.rnn import cpu


def test_the_installation_is_reported_and_checked(capsys):
    assert self_check.main() == 0
    report = capsys.readouterr().out
    assert torch.__version__.partition("+")[0] in report
    assert f"instruction set  {native.target()}" in report
    for name in ("ConvLSTM", "ConvGRU", "Conv2d", "tree CRF", "chain CRF"):
        assert f"{name:17}ok" in report


def test_plain_pytorch_is_not_passed_off_as_checked_kernels(capsys, monkeypatch):
    monkeypatch.setattr(self_check, "native", None)
    with fastconvlstm.backend("reference"):
        assert self_check.main() == 0
    report = capsys.readouterr().out
    assert "C++ kernels      not built" in report
    assert "ConvLSTM         ran in plain PyTorch" in report


@pytest.mark.parametrize("factor", [1.1, torch.nan, "not a number"])
def test_a_wrong_gradient_or_an_error_fails_only_its_check(capsys, monkeypatch, factor):
    def spoilt_backward(*arguments, backward=cpu.backward):
        backward(*arguments)
        arguments[4].bias.mul_(factor)

    monkeypatch.setattr(cpu, "backward", spoilt_backward)
    assert self_check.main() == 1
    report = capsys.readouterr().out
    assert "ConvLSTM         FAILED" in report
    assert "tree CRF         ok" in report
