"""Memory formats for any number of axes."""

from torch import Tensor, nn


def in_layout(tensor: Tensor, channels_last: bool, axis: int = 1) -> Tensor:
    return tensor.movedim(axis, -1).contiguous().movedim(-1, axis) if channels_last else tensor


def put_channels_last(model: nn.Module) -> None:
    """Converts the convolutions' weights, in place."""
    for weight in model.parameters():
        weight.data = in_layout(weight.data, weight.dim() > 2)
