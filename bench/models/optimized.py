"""Any module as a workload: as it is, and with `fastconvlstm.optimize`."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

import fastconvlstm
from bench.compiling import compile_once
from bench.layouts import in_layout, put_channels_last
from bench.registry import INFERENCE, TRAINING, Builder, Call, Workload
from bench.report import OURS

OURS_CHANNELS_LAST = f"{OURS} channels-last"
# Rounding flips a few ReLUs and maxima, which moves a network's gradients. In ResNet-18, PyTorch's
# own two memory formats differ by 1% in the first weight's gradient.
NETWORK_TOLERANCES = {INFERENCE: 1e-3, TRAINING: 0.1}


@dataclass(frozen=True)
class Case:
    """A module and its input.

    Attributes:
        make: Gives the module, which maps one tensor to one tensor.
        shape: The input's.
        is_layer: Whether it is a part of a network, so that its input needs a gradient too.
        is_sequence: Whether time comes before the batch and the channels.
        stays_in_eval: Keeps dropout off and the norms' statistics fixed in training too.
    """

    make: Callable[[], nn.Module]
    shape: tuple[int, ...]
    description: str
    is_layer: bool = False
    is_sequence: bool = False
    stays_in_eval: bool = False
    autocast: torch.dtype | None = None


@functools.lru_cache(maxsize=1)  # The contenders copy it, which is quicker than building it.
def _module(make: Callable[[], nn.Module]) -> nn.Module:
    torch.manual_seed(0)
    return make()


def build(
    case: Case,
    mode: str,
    convert: Callable[[nn.Module], Callable[[Tensor], Tensor]] = lambda module: module,
    channels_last: bool = False,
) -> Call:
    """Training finds every gradient, and gives those of the input and of the first weight."""
    is_training = mode == TRAINING
    module = copy.deepcopy(_module(case.make)).train(is_training and not case.stays_in_eval)
    if channels_last:
        put_channels_last(module)
    forward = convert(module)  # Before the weights are listed, since it may replace some.
    torch.manual_seed(1)
    input = in_layout(torch.randn(case.shape), channels_last, axis=1 + case.is_sequence)
    trained = [input.requires_grad_()] * (is_training and case.is_layer) + [*module.parameters()]
    incoming: list[Tensor] = []

    def call() -> Sequence[Tensor]:
        autocast = torch.autocast("cpu", case.autocast, enabled=case.autocast is not None)
        with torch.set_grad_enabled(is_training), autocast:
            output = forward(input)
        if not is_training:
            return [output]
        if not incoming:
            noise = torch.randn(output.shape, generator=torch.Generator().manual_seed(2))
            incoming.append(torch.empty_like(output).copy_(noise))
        return [output, *torch.autograd.grad(output, trained, incoming)[: 1 + case.is_layer]]

    return call


def workload(
    name: str,
    case: Case,
    mode: str,
    layouts: Sequence[bool] = (False, True),
    more_contenders: Mapping[str, Builder] | None = None,
) -> Workload:
    """Each of `layouts`, which say if the channels are last, is timed with and without us."""
    contenders: dict[str, Builder] = {}
    for ours, channels_last in zip((OURS, OURS_CHANNELS_LAST), layouts, strict=False):
        contenders[ours] = partial(build, case, mode, fastconvlstm.optimize, channels_last)
        peer = "channels-last" if channels_last else "eager"
        contenders[peer] = partial(build, case, mode, channels_last=channels_last)
    tolerance = 1e-4 if case.is_layer else NETWORK_TOLERANCES[mode]
    if case.autocast is not None:
        tolerance = 8 * torch.finfo(case.autocast).eps
    contenders |= more_contenders or {}
    return Workload(name, mode, contenders, case.description, tolerance=tolerance)


def frozen(case: Case, mode: str) -> Builder:
    """Under `torch.compile`, with the weights packed ahead of time."""
    return partial(build, case, mode, partial(compile_once, freeze=True), channels_last=True)
