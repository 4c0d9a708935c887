"""Inputs and weights as users have them, in place of unit noise and a fresh initialisation."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

TRAINING_STEPS = 100


def smooth(noise: Tensor) -> Tensor:
    """Blurs (T, B, C, H, W) into patches a few pixels wide, with about unit variance."""
    return 7 * F.avg_pool2d(noise.flatten(0, 1), 7, 1, 3).view_as(noise)


def raw_counts(noise: Tensor) -> Tensor:
    """A satellite's reflectances: whole numbers, mostly near 1,500, and up to 10,000 in clouds."""
    return (1500 * (smooth(noise) + 0.1 * noise).exp()).clamp_max(10_000).round()


def rain(noise: Tensor) -> Tensor:
    """Millimetres an hour: zero at five pixels of six, and heavy-tailed at the others."""
    return (2 * (smooth(noise) - 1)).expm1().clamp_min(0)


def no_data_border(noise: Tensor) -> Tensor:
    """A radar's picture, which is a disc, with the usual fill value around it."""
    rows, columns = (torch.linspace(-1, 1, side) for side in noise.shape[-2:])
    return noise.masked_fill(rows[:, None] ** 2 + columns**2 > 1, -9999)


def one_nan(noise: Tensor) -> Tensor:
    noise[tuple(side // 2 for side in noise.shape)] = math.nan
    return noise


VALUES: dict[str, Callable[[Tensor], Tensor]] = {
    "raw counts": raw_counts,
    "rain": rain,
    "no-data border": no_data_border,
    "one NaN": one_nan,
}


def train(layer: nn.Module, in_channels: int, hidden_channels: int) -> None:
    """Teaches `layer` to predict drifting patches, at a rate that moves its weights far."""
    head = nn.Conv2d(hidden_channels, in_channels, 1)
    optimizer = torch.optim.Adam([*layer.parameters(), *head.parameters()], lr=1e-2)
    with torch.enable_grad():
        for _ in range(TRAINING_STEPS):
            patches = smooth(torch.randn(1, 1, in_channels, 12, 12))
            frames = torch.cat([patches.roll(shift, -1) for shift in range(5)])
            predicted = head(layer(frames[:-1])[0].flatten(0, 1))
            optimizer.zero_grad()
            F.mse_loss(predicted, frames[1:].flatten(0, 1)).backward()
            optimizer.step()
