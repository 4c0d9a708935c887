"""What an event is made of: where the objects go, relative to the performer and to each other."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastconvlstm.data.ecat import CORNERS, JOINTS

_SPINE = 0
_LEFT_HAND = slice(3, 6)  # wrist, hand and tip
_RIGHT_HAND = slice(9, 12)


def relative_features(windows: Tensor) -> Tensor:
    """Turns coordinates (B, T, 63) into offsets, distances, velocities and headings (B, T, F)."""
    points = windows.unflatten(-1, (-1, 3))
    spine = points[:, :, _SPINE, None]
    hands = torch.stack([points[:, :, side].mean(2) for side in (_LEFT_HAND, _RIGHT_HAND)], dim=2)
    centres, sides = _markers(points[:, :, JOINTS:].unflatten(2, (2, CORNERS)))

    # Each of these has an axis of two, for the objects or for the hands.
    velocity = _velocity(centres)
    travel = centres[:, -1:] - centres[:, :1]
    heading = travel / (_length(travel) + 0.02)
    to_hands = hands[:, :, None] - centres[:, :, :, None]
    nearness = (-10 * _length(to_hands)).softmax(3)
    features = [
        _squash(centres - centres[:, :1], 0.05),
        _squash(_length(centres - centres[:, :1]), 0.02),
        _squash(velocity, 0.005),
        _squash(_length(velocity), 0.002),
        _squash(_length(travel), 0.02).expand(-1, windows.shape[1], -1, -1),
        _squash(_length((nearness * _velocity(hands)[:, :, None]).sum(3) - velocity), 0.005),
        _squash(_length(_velocity(hands)), 0.005),
        hands - spine,
        *_turning(sides),
    ]
    for offset in ((nearness * to_hands).sum(3), spine - centres, centres.flip(2) - centres):
        distance = _length(offset)
        ahead = (offset * heading).sum(-1, keepdim=True)
        features += [
            _squash(offset, 0.2),
            _squash(distance, 0.1),
            _squash(distance - distance[:, :1], 0.02),
            _squash((offset * velocity).sum(-1, keepdim=True) / (distance + 0.02), 0.002),
            _squash(ahead, 0.1),
            _squash(_length(offset - ahead * heading), 0.1),
            ahead / (distance + 0.02),
        ]
    return torch.cat(features, dim=-1).flatten(2)


def _markers(corners: Tensor) -> tuple[Tensor, Tensor]:
    """Centres (B, T, 2, 3) and sides in the image plane (B, T, 2, 4, 2) of the objects' markers.

    A corner often takes the depth of the wall behind it, but still lies on the right ray from the
    camera. So the rays are averaged, and the depth is a median over corners and frames.
    """
    depths = corners[..., 2:].masked_fill(corners[..., 2:] < 0.01, torch.nan)
    rays = corners / depths
    centre_ray = rays.nanmean(3, keepdim=True).nan_to_num()
    rays = torch.where(rays.isnan(), centre_ray, rays)
    # Sorting puts NaN last. The second nearest of four is right unless three corners are wrong.
    depth = depths.sort(3).values[:, :, :, 1].nan_to_num()
    depth = _neighbours(depth, 2).sort(-1).values[..., 2]
    sides = (rays.roll(-1, 3) - rays)[..., :2] * depth[..., None]
    return centre_ray.squeeze(3) * depth, sides


def _turning(sides: Tensor) -> list[Tensor]:
    """A marker's shape, and how it turns: this tells rolling from sliding."""
    before = _neighbours(sides, 1)[..., 0]
    cross = before[..., 0] * sides[..., 1] - before[..., 1] * sides[..., 0]
    dot = (before * sides).sum(-1)
    turn = torch.atan2(cross.sum(-1, keepdim=True), dot.sum(-1, keepdim=True) + 1e-6)
    lengths = _length(sides).squeeze(-1)
    return [
        _squash(turn.abs(), 0.02),
        _squash(turn.cumsum(1).abs(), 0.1),
        _squash(_length((sides - before).flatten(3)), 0.005),
        _squash(lengths.mean(-1, keepdim=True), 0.1),
        _squash(lengths.amax(-1, keepdim=True) - lengths.amin(-1, keepdim=True), 0.02),
        (sides.abs().prod(-1) / (lengths.square() + 1e-6)).mean(-1, keepdim=True),  # tilt
    ]


def _neighbours(values: Tensor, reach: int) -> Tensor:
    """Adds a last axis with the frames within `reach` of each frame, repeating the end frames."""
    frames = torch.arange(values.shape[1], device=values.device)
    rows = F.pad(F.pad(frames, (reach, 0)), (0, reach), value=len(frames) - 1)
    return values[:, rows].unfold(1, 2 * reach + 1, 1)


def _velocity(positions: Tensor) -> Tensor:
    around = _neighbours(positions, 1)
    return (around[..., 2] - around[..., 0]) / 2


def _length(vectors: Tensor) -> Tensor:
    return torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)


def _squash(values: Tensor, scale: float) -> Tensor:
    """Linear up to about `scale` and logarithmic beyond, so that tracking glitches stay small."""
    return (values.abs() / scale).log1p().copysign(values)
