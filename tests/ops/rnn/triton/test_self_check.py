"""The check of a configuration's first use, which only CUDA tensors set off by themselves."""

from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

from fastconvlstm.ops.gpu import first_use
from fastconvlstm.ops.rnn.triton import launcher, self_check
from tests.ops.rnn.cases import Case, check_case, random_case

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def _check_on_any_device(monkeypatch):
    monkeypatch.setattr(first_use, "_passed", set())
    if DEVICE == "cpu":
        monkeypatch.setattr(first_use, "CHECKED_DEVICE", "cpu")
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Some Card")


@pytest.mark.parametrize("seed", range(4))
def test_sound_kernels_pass_once_and_leave_the_generator_alone(seed):
    case = random_case(seed, steps=1 + seed % 2, hidden_channels=2, kernel_size=(2,))
    state = torch.get_rng_state()
    with mock.patch.object(self_check, "compare", wraps=self_check.compare) as compare:
        check_case(case, "triton", DEVICE)
        assert compare.call_count == 3  # Inference, and both passes of training.
        check_case(case, "triton", DEVICE)
        assert compare.call_count == 3
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(("kernel", "name"), [("forward", "output"), ("backward", "gradient")])
def test_a_wrong_kernel_is_caught(kernel, name):
    usual = launcher.Launcher.launch

    def launch_wrongly(self, launched, plan, *rest):
        is_wrong = launched.function.__name__.startswith(kernel)
        usual(self, launched, plan._replace(activation="identity") if is_wrong else plan, *rest)

    with (
        mock.patch.object(launcher.Launcher, "launch", launch_wrongly),
        pytest.raises(RuntimeError, match=f"wrong {name}.*FASTCONVLSTM_BACKEND=reference"),
    ):
        check_case(
            Case(steps=2, hidden_channels=2, map_size=(3,), kernel_size=(2,)), "triton", DEVICE
        )
