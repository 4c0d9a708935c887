"""The timed calls of a model."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from bench.registry import Call


def inference_call(
    model: nn.Module, predict: Callable[[], Tensor], autocast: torch.dtype | None
) -> Call:
    model.eval()

    @torch.no_grad()
    def infer() -> Sequence[Tensor]:
        with torch.autocast("cpu", autocast, enabled=autocast is not None):
            return [predict()]

    return infer


def training_call(
    model: nn.Module,
    find_loss: Callable[[], Tensor],
    autocast: torch.dtype | None,
    checked: Sequence[Tensor],
) -> Call:
    """Finds every gradient, and gives the loss and the gradients of the `checked` weights."""

    def train() -> Sequence[Tensor]:
        model.zero_grad()
        with torch.autocast("cpu", autocast, enabled=autocast is not None):
            loss = find_loss()
        loss.backward()
        return [loss, *(weight.grad for weight in checked if weight.grad is not None)]

    return train
