"""Kinds of values on which a Winograd tile could lose its accuracy. Maps are the last two axes."""

import torch


def _in_a_corner(values, fill):
    values[..., : values.shape[-2] // 2, : values.shape[-1] // 3] = fill
    return values


def _per_pixel(shape):
    return (*shape[:-3], 1, *shape[-2:])


def _one_loud_pixel(shape):
    values = torch.randn(shape)
    values[..., shape[-2] // 2, shape[-1] // 3] *= 1e5
    return values


VALUES = {
    "noise": torch.randn,
    "heavy tails": lambda shape: torch.empty(shape).cauchy_(),
    "sparse events": lambda shape: torch.empty(shape).bernoulli_(0.02),
    "raw counts": lambda shape: torch.randint(10_000, shape).float(),
    "offset": lambda shape: 290 + 5 * torch.randn(shape),
    "fill values": lambda shape: _in_a_corner(torch.rand(shape), -9999),
    "one loud pixel": _one_loud_pixel,
    "rectified": lambda shape: 8 * torch.randn(shape).relu(),
}

# Each changes weights that were drawn as noise.
WEIGHTS = {
    "initial": lambda weight: weight,
    "zero": torch.zeros_like,
    "tiny": lambda weight: weight * 1e-4,
    # Training leaves them larger, with heavy tails and rows of unequal size.
    "trained": lambda weight: (
        weight
        * torch.empty_like(weight).log_normal_(0, 0.6)
        * torch.empty_like(weight[:, :1, :1, :1]).log_normal_(0, 0.4)
    ),
}

# The gradients that come into an output.
LOSSES = {
    "noise": torch.randn,
    "mean": lambda shape: torch.full(shape, 1e-6),
    "masked": lambda shape: _in_a_corner(torch.randn(shape), 0),
    "sparse labels": lambda shape: torch.randn(shape) * (torch.rand(_per_pixel(shape)) < 0.03),
    "weighted": lambda shape: torch.randn(shape) * torch.empty(_per_pixel(shape)).log_normal_(0, 3),
    "one loud pixel": _one_loud_pixel,
    "vanishing": lambda shape: torch.randn(shape) * 1e-25,
}
