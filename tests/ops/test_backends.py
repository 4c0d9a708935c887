"""The choice of back end, on machines that lack something, and the check of a first use."""

import contextlib
import os
import subprocess
import sys
import threading
import warnings
from unittest import mock

import pytest
import torch

import fastconvlstm
from fastconvlstm.ops import backends, extension
from fastconvlstm.ops.gpu import first_use
from tests.emulator import compile_for

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def _forget_devices():
    caches = (backends._probe, backends._choose_default)
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


def pretend_card(capability=(9, 0), is_capturing=False):
    return mock.patch.multiple(
        torch.cuda,
        is_available=lambda: True,
        get_device_name=lambda device: "Some Card",
        get_device_capability=lambda device: capability,
        device=contextlib.nullcontext,
        is_current_stream_capturing=lambda: is_capturing,
    )


def assert_falls_back(device, forced, reason):
    with pytest.warns(fastconvlstm.SlowPathWarning, match=reason) as caught:
        choices = [backends.select_backend(device) for _ in range(3)]
    assert len(caught) == 1
    assert all(name == "reference" and reason in fallback for name, fallback in choices)
    with pytest.raises(RuntimeError, match=reason), fastconvlstm.backend(forced):
        backends.choose_backend(device)


def test_an_old_card():
    pytest.importorskip("triton")
    with pretend_card((6, 1)):
        assert_falls_back(CUDA, "triton", "Some Card has compute capability 6.1")


def test_a_missing_c_compiler():
    probe = pytest.importorskip("fastconvlstm.ops.gpu.probe")
    failure = RuntimeError("Failed to find C compiler.")
    with pretend_card(), mock.patch.object(probe, "compile_and_load", side_effect=failure):
        assert_falls_back(CUDA, "triton", "Failed to find C compiler")


def choose_on_a_sound_card():
    with pretend_card(), warnings.catch_warnings():
        warnings.simplefilter("error", fastconvlstm.SlowPathWarning)
        assert backends.select_backend(CUDA) == ("triton", None)


def test_a_sound_card_gets_triton_without_a_launch():
    pytest.importorskip("triton")
    assert compile_for([75], choose_on_a_sound_card) == []


def test_a_missing_extension(monkeypatch):
    monkeypatch.setattr(extension, "native", None)
    assert_falls_back(CPU, "cpu", "install a C")


def test_a_compiled_model_warns_too(monkeypatch):
    monkeypatch.setattr(extension, "native", None)
    cell = torch.compile(fastconvlstm.ConvLSTMCell(2, 3), fullgraph=True, backend="eager")
    with pytest.warns(fastconvlstm.SlowPathWarning, match="were not built"):
        cell(torch.randn(1, 2, 4, 4))
    torch.compiler.reset()


def test_the_environment_picks_the_back_end_for_every_thread():
    script = """
from concurrent.futures import ThreadPoolExecutor
import importlib, os, torch
from fastconvlstm.ops import backends
print(ThreadPoolExecutor().submit(backends.choose_backend, torch.device("cpu")).result())
with backends.backend("cpu"):
    print(backends.choose_backend(torch.device("cpu")))
os.environ["FASTCONVLSTM_BACKEND"] = "cuda"
importlib.reload(backends)
"""
    environment = os.environ | {"FASTCONVLSTM_BACKEND": "reference"}
    command = [sys.executable, "-c", script]
    finished = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert finished.stdout.split() == ["reference", "cpu"]
    assert "FASTCONVLSTM_BACKEND: expected one of" in finished.stderr


def comparing(found, expected):
    return mock.Mock(return_value={"output": (torch.tensor(found), torch.tensor(expected))})


def test_a_configuration_is_checked_once_and_never_during_a_capture():
    configuration, compare = object(), comparing([1.001, -torch.inf], [1.0, -torch.inf])
    with pretend_card(is_capturing=True):
        first_use.check_once(configuration, CUDA, compare, 0.01)
    assert compare.call_count == 0
    with pretend_card():
        for _ in range(2):
            first_use.check_once(configuration, CUDA, compare, 0.01)
    assert compare.call_count == 1


@pytest.mark.parametrize("wrong", [1.1, torch.nan, torch.inf])
def test_a_wrong_result_names_the_card_and_the_way_out_each_time(wrong):
    pytest.importorskip("triton")
    message = "wrong output on Some Card.*FASTCONVLSTM_BACKEND=reference"
    for _ in range(2):
        with pretend_card(), pytest.raises(RuntimeError, match=message):
            first_use.check_once("wrong", CUDA, comparing([wrong], [1.0]), 0.01)


def test_a_check_is_apart_from_the_callers_modes():
    seen = []

    def compare():
        seen.extend([torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")])
        seen.append(threading.current_thread() is threading.main_thread())
        first_use.check_once("nested", CUDA, pytest.fail, 0)
        return {}

    with pretend_card(), torch.inference_mode(), torch.autocast("cpu"):
        first_use.check_once(object(), CUDA, compare, 0)
    assert seen == [True, False, False]
