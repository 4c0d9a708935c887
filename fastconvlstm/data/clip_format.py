"""How clips are sampled and cropped for a model. Its checkpoint keeps this."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fastconvlstm.ops.arguments import check_count, per_axis

# At the paper's frame height of 256, these give crops of 256, 224, 192 and 168.
_CROP_SCALES = (1.0, 0.875, 0.75, 0.65625)


@dataclass(frozen=True)
class ClipFormat:
    """The defaults are the paper's.

    Attributes:
        frames: Taken from a clip, equidistant in time.
        frame_size: (H, W) that they are resized to.
        crop_size: The side of the square crops that the model sees, or None for whole frames.
        mirror: Whether a mirror image has the same label.
        frame_seconds: The usual time between two sampled frames in training, if known. A stream
            should be fed at this pace.

    Example:
        >>> [view.shape[-1] for view in ClipFormat(mirror=False).views(torch.zeros(3, 256, 340))]
        [224, 224, 224, 224, 224]
    """

    frames: int = 20
    frame_size: tuple[int, int] = (256, 340)
    crop_size: int | None = 224
    mirror: bool = True
    frame_seconds: float | None = None

    def __post_init__(self) -> None:
        check_count("frames", self.frames)
        object.__setattr__(self, "frame_size", per_axis("frame_size", self.frame_size, 2))
        if self.crop_size is not None and not 0 < self.crop_size <= min(self.frame_size):
            raise ValueError(
                f"crop_size: expected one that fits frames of {self.frame_size}, "
                f"got {self.crop_size}"
            )

    @property
    def view_size(self) -> tuple[int, int]:
        return self.frame_size if self.crop_size is None else (self.crop_size, self.crop_size)

    def views(self, frames: Tensor) -> list[Tensor]:
        """The views of `frames` (..., H, W) for evaluation: five crops, and their mirror images."""
        views = [frames] if self.crop_size is None else _five_crops(frames, self.crop_size)
        return views + [view.flip(-1) for view in views if self.mirror]

    def random_view(self, frames: Tensor) -> Tensor:
        """A view of one clip's uint8 `frames` (T, 3, H, W) for training, alike for all its frames.

        It is a corner or the centre at one of four sizes, resized, and mirrored half the time.
        """
        if self.crop_size is not None:
            side = round(min(frames.shape[-2:]) * _CROP_SCALES[_draw(len(_CROP_SCALES))])
            crop = _five_crops(frames, side)[_draw(5)]
            # Only the CPU resizes bytes, and it is several times quicker at that than at floats.
            crop = crop if crop.is_cpu else crop.float()
            frames = F.interpolate(crop, self.view_size, mode="bilinear", antialias=True)
            frames = frames if frames.is_cpu else frames.round().to(torch.uint8)
        return frames.flip(-1) if self.mirror and _draw(2) else frames


def _draw(choices: int) -> int:
    return int(torch.randint(choices, ()))


def _five_crops(frames: Tensor, side: int) -> list[Tensor]:
    bottom, right = frames.shape[-2] - side, frames.shape[-1] - side
    corners = ((bottom // 2, right // 2), (0, 0), (0, right), (bottom, 0), (bottom, right))
    return [frames[..., top : top + side, left : left + side] for top, left in corners]
